// out = factor x w^T + bias, for floats x whose columns are in the order of pk::dealt_col. The weights are the left
// factor, since that one can come from registers, and since tiles can be narrower than they can be low.
//
// Config: Weights, Output, Bias; RightRing, of x; lines, of the weights in a tile; ahead; waves, resident;
// grouped, if each group of x's rows has weights of its own; Offset.
#pragma once
#include "lib/product.h"

namespace int8 {

template <class C> struct DealtMatmul {
  using Team = pk::Team<C::waves>;
  using Right = pk::Factor<typename C::RightRing>;
  using Left = pk::DealtFactor<typename C::Weights, typename Right::Element, C::lines, Right::depth, C::ahead>;
  using Shared = pk::Product<Team, Left, Right>;
  static constexpr int threads = Shared::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      typename Right::Source x;
      typename C::Weights weights;
      pk::Tensor<const typename C::Bias, 2> bias;  // [groups, N], optional
      pk::Tensor<const typename C::Offset, 1> offsets;
      pk::Tensor<typename C::Output, 3> out;  // [splits, M, N], contiguous
      float factor;
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  // `row` is the first of the weights' lines, and `col` of x's rows.
  static PK_DEVICE pk::GroupedJob job(const Args& args, int number) {
    const pk::uint32 down = pk::ceil_div(args.weights.lines(), C::lines), splits = args.out.size[0];
    const int M = args.out.size[1], all_cols = args.jobs.count / (down * splits) * Shared::cols;
    pk::ProductJob job = Shared::job(number, down, all_cols, args.weights.depth(), splits);
    pk::GroupTile tile{0, job.col, M - job.col};
    if constexpr (C::grouped) tile = pk::group_tile(args.offsets, M, Shared::cols, job.col / Shared::cols);
    job.col = tile.row, job.steps = tile.group < 0 ? 0 : job.steps;
    return {job, tile.group, tile.rows};
  }

  static PK_DEVICE void run(const Args& args, Shared& product) {
    const auto describe = [&](int number) { return job(args, number); };
    if (pk::thread_index() == threads - 1) args.x.prefetch();
    if constexpr (C::grouped) {
      pk::await_earlier_kernels();
    } else if (const pk::GroupedJob first = describe(pk::block_index()); first.col == 0) {
      Left::prefetch(args.weights, first.row, first.first_step * Shared::depth);
    }
    product.run(args.jobs, describe, args.weights, args.x, [&](const pk::GroupedJob& job, Team& team, auto multiply) {
      const int N = args.weights.lines();
      pk::PerRowOf<Team, C::lines> scale, bias;
      team.for_each_row(scale, [&](pk::Position at) {
        if (job.group < 0) return;
        const int line = pk::min(job.row + at.row, N - 1);
        scale[at] = args.weights.group(job.group).line_scale(line);
        if (args.bias.data && job.split == 0) bias[at] = float(*args.bias.at(job.group, line));
      });
      const auto& sums = multiply();
      team.for_each_row(scale, [&](pk::Position at) { scale[at] *= args.factor; });
      typename C::Output* const out = args.out.at(job.split, job.col) + job.row;
      team.for_each(sums, [&](float sum, pk::Position at) {
        const typename C::Output result(pk::fma(sum, scale[at], bias[at]));
        if (at.col < job.rows && at.row < N - job.row) out[pk::int64(at.col) * N + at.row] = result;
      });
    });
  }
};

}  // namespace int8
