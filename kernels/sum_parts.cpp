// Sums the partial results of jobs that shared one.
//
// Parameters: INPUT, OUTPUT; WIDTH, the neighbouring elements that a thread takes: 1, or 4 where rows allow vectors.
#include <portakern.h>

#include "short_run.h"

struct Args {
  pk::Tensor<const INPUT, 3> parts;  // [rows, parts, cols]
  pk::Tensor<OUTPUT, 2> sum;
};

using Total = pk::Select<pk::is_same<INPUT, pk::int32>, pk::int32, float>;

PK_KERNEL(sum_parts, Args, pk::NoShared, 256, 1) {
  const pk::uint64 first = (pk::uint64(pk::block_index()) * pk::block_size() + pk::thread_index()) * WIDTH;
  const pk::int64 row = first / args.sum.size[1], col = first % args.sum.size[1];
  if (row >= args.sum.size[0]) return;

  constexpr int at_once = 4;
  Total sum[WIDTH] = {};
  PK_ROLLED for (int part = 0; part < args.parts.size[1]; part += at_once) {
    Total terms[at_once][WIDTH] = {};
    PK_UNROLL for (int n = 0; n < at_once; ++n)
      if (part + n < args.parts.size[1]) load_run<WIDTH>(terms[n], args.parts.at(row, part + n, col));
    PK_UNROLL for (const auto& term : terms)
      PK_UNROLL for (int i = 0; i < WIDTH; ++i) sum[i] += term[i];
  }
  store_run<WIDTH>(args.sum.at(row, col), sum);
}
