// The product of floats with quantised weights, which become floats a tile at a time: out = factor x w^T + bias.
// With `transposed` it is x w, which is a layer's gradient to its input.
//
// Config: Weights, Output, Bias; transposed; LeftRing, and two Buffers for the floats; wave_rows, wave_cols;
// grouped, if each group of x's rows has weights of its own; Offset.
#pragma once
#include "lib/product.h"

namespace int8 {

template <class C> struct FloatMatmul {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::Factor<typename C::LeftRing>;
  using Right = pk::DecodedFactor<typename C::Weights, typename C::Buffers, C::transposed>;
  using Shared = pk::Product<Team, Left, Right>;
  static constexpr int threads = Shared::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      typename Left::Source x;
      typename C::Weights weights;
      pk::Tensor<const typename C::Bias, 2> bias;  // [groups, N], optional
      pk::Tensor<const typename C::Offset, 1> offsets;
      pk::Tensor<typename C::Output, 2> out;
      float factor;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& product) {
    if (C::grouped) pk::await_earlier_kernels();
    const int rows = args.out.size[0], cols = args.out.size[1], depth = Right::all_depth(args.weights);
    const auto describe = [&](int number) -> pk::GroupedJob {
      if constexpr (C::grouped) return Shared::grouped_job(number, args.jobs, args.offsets, rows, cols, depth);
      const pk::ProductJob job = Shared::job(number, pk::ceil_div(rows, +Shared::rows), cols, depth);
      return {job, 0, rows - job.row};
    };
    product.run(args.jobs, describe, args.x, args.weights, [&](const pk::GroupedJob& job, Team& team, auto multiply) {
      const auto& sums = multiply();
      pk::View<typename C::Output> out = args.out.matrix().from(job.row, job.col);
      out.rows = job.rows;
      if (C::grouped && job.group < 0) return pk::write_zeros<Team::threads>(out, Shared::cols);
      team.write(out, sums, [&](float sum, pk::Position at) {
        if (C::transposed) return sum;
        const int col = pk::min(job.col + at.col, cols - 1);
        return pk::fma(sum, args.factor, args.bias.data ? float(*args.bias.at(job.group, col)) : 0.0f);
      });
    });
  }
};

}  // namespace int8
