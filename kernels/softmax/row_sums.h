// Each row's sum of y dy, which the gradient of a broadcast mask needs. The inputs are that of backward.h.
//
// Config: that of sweep.h.
#pragma once
#include "softmax/sweep.h"

namespace softmax {

template <class C> struct RowSum {
  struct Args {
    PK_FIELDS(float* sums;)
  };

  static constexpr bool exponentiates = false, sums = true, writes = false, hides = false;
  const Args& args;
  Span visible;

  PK_DEVICE RowSum(const Args& args, const Rows<C>& rows, const Place<C>&) : args(args), visible{0, rows.size()} {}

  PK_DEVICE float term(float y, float dy) const { return y == 0.0f ? 0.0f : y * dy; }

  PK_DEVICE void finish(const Summary<C>& summary, const Place<C>& place) const {
    if (place.leads()) args.sums[place.row] = summary.terms;
  }
};

template <class C> using RowSums = Sweep<C, RowSum<C>>;

}  // namespace softmax
