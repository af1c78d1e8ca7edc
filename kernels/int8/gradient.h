// A layer's gradient to its input: out = upstream w, for quantised weights that become floats a tile at a time.
//
// Config: Weights, Output; LeftRing, and two Buffers for the floats; wave_rows, wave_cols;
// grouped, if each group of rows has weights of its own; Offset.
#pragma once
#include "lib/product.h"

namespace int8 {

template <class C> struct Gradient {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::Factor<typename C::LeftRing>;
  using Right = pk::DecodedFactor<typename C::Weights, typename C::Buffers>;
  using Shared = pk::Product<Team, Left, Right>;
  static constexpr int threads = Shared::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      typename Left::Source upstream;
      typename C::Weights weights;
      pk::Tensor<const typename C::Offset, 1> offsets;
      pk::Tensor<typename C::Output, 2> out;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& product) {
    if (C::grouped) pk::await_earlier_kernels();
    const int rows = args.out.size[0], cols = args.out.size[1], depth = args.weights.lines();
    const auto describe = [&](int number) -> pk::GroupedJob {
      if constexpr (C::grouped) return Shared::grouped_job(number, args.jobs, args.offsets, rows, cols, depth);
      const pk::ProductJob job = Shared::job(number, pk::ceil_div(rows, +Shared::rows), cols, depth);
      return {job, 0, rows - job.row};
    };
    const auto write = [&](const pk::GroupedJob& job, Team& team, auto multiply) {
      const auto& sums = multiply();
      pk::View<typename C::Output> out = args.out.matrix().from(job.row, job.col);
      out.rows = job.rows;
      if (C::grouped && job.group < 0) pk::write_zeros<Team::threads>(out, Shared::cols);
      else team.write(out, sums);
    };
    product.run(args.jobs, describe, args.upstream, args.weights, write);
  }
};

}  // namespace int8
