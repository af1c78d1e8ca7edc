// Each row's sum of y dy, which the gradient of a broadcast mask needs. The inputs are those of backward.cpp.
//
// Parameters: those of sweep.h.
#include <portakern.h>

#include "softmax/sweep.h"

struct Args {
  Rows rows;
  float *sums, *summaries;
};

struct RowSum {
  static constexpr bool exponentiates = false, sums = true, writes = false, hides = false;
  const Args& args;
  Span visible;

  PK_DEVICE RowSum(const Args& args, const Place&) : args(args), visible{0, args.rows.size()} {}

  PK_DEVICE float term(float y, float dy) const { return y == 0.0f ? 0.0f : y * dy; }

  PK_DEVICE void finish(const Summary& row, const Place& place) const {
    if (place.leads()) args.sums[place.row] = row.sum;
  }
};

SWEEP_KERNEL(softmax_row_sums, RowSum)
