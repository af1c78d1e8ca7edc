// Sums the partial results of jobs that shared one.
//
// Config: Input, Output; width, the neighbouring elements that a thread takes: 1, or 4 where rows allow vectors.
#pragma once
#include "lib/short_run.h"

namespace reduce {

template <class C> struct SumParts {
  using Total = pk::Select<pk::is_same<typename C::Input, pk::int32>, pk::int32, float>;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1, at_once = 4;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Input, 3> parts;  // [rows, parts, cols]
      pk::Tensor<typename C::Output, 2> sum;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const pk::uint64 first = (pk::uint64(pk::block_index()) * pk::block_size() + pk::thread_index()) * C::width;
    const pk::int64 row = first / args.sum.size[1], col = first % args.sum.size[1];
    if (row >= args.sum.size[0]) return;

    Total sum[C::width] = {};
    PK_ROLLED for (int part = 0; part < args.parts.size[1]; part += at_once) {
      Total terms[at_once][C::width] = {};
      PK_UNROLL for (int n = 0; n < at_once; ++n)
        if (part + n < args.parts.size[1]) pk::load_run<C::width>(terms[n], args.parts.at(row, part + n, col));
      PK_UNROLL for (const auto& term : terms)
        PK_UNROLL for (int i = 0; i < C::width; ++i) sum[i] += term[i];
    }
    pk::store_run<C::width>(args.sum.at(row, col), sum);
  }
};

}  // namespace reduce
