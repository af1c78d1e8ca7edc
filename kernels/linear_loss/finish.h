// Each row's loss, from its tiles' statistics. Then makes its terms the logits' gradient, but for a scale, which later
// kernels apply. A block takes a row.
//
// Config: Element; folded, as in logits.h; tile_cols, the width of its tiles.
#pragma once
#include "lib/compensated_sum.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct Finish {
  using T = typename C::Element;
  using Shared = pk::NoShared;
  using Run = pk::Vector<T, pk::vector_size<T>>;
  static constexpr int threads = C::folded ? pk::wave_size : 256, resident = 1;
  static constexpr bool is_exact = sizeof(T) == 4;

  struct Args {
    PK_FIELDS(
      Chunk chunk;
      const int *order, *cols;
      const float* chosen;
      pk::Tensor<const float, 3> statistics;
      int classes, averages;
      int depth;  // ignored rows up to a multiple of this are multiplied, so they must be zero
      float softcap, smoothing, confidence;  // the last is 1 - smoothing, from before that was rounded
      float gain;                           // keeps small terms within the range of their type
      pk::Tensor<const float, 1> upstream;  // for each row, or null
      float *losses, *counts;
      pk::Tensor<T, 2> terms;  // or null
      pk::Tensor<T, 2> rows;   // of x, if they are to take the scale
      float* scales;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Row {
    float chosen, shift;
    float others, sum;  // of exp(logit - shift), without the target's and with it
    float loss;
    bool tiles_agree;   // on the shift
  };

  // Each wave works it out for itself.
  static PK_DEVICE Row summary(const Args& args, int row) {
    const auto for_each_tile = [&](auto f) {
      for (int tile = pk::lane_index(); tile < args.statistics.size[1]; tile += pk::wave_size)
        f(args.statistics.at(row, tile));
    };
    const float chosen = args.chosen[row];
    float highest = chosen, lowest = chosen;
    for_each_tile([&](const float* tile) {
      highest = pk::max(highest, tile[shift]), lowest = pk::min(lowest, tile[shift]);
    });
    highest = pk::wave_reduce(highest, pk::Max{}), lowest = pk::wave_reduce(lowest, pk::Min{});

    pk::CompensatedSum<is_exact> sums = {}, rises = {};
    for_each_tile([&](const float* tile) {
      sums.add(tile[exp_sum], pk::exp_of_difference(tile[shift], highest));
      if (args.smoothing > 0.0f) rises.add(tile[rise_sum]);
    });
    const float others = sums.over_lanes(pk::wave_size), own = pk::exp_of_difference(chosen, highest);
    const float rise = rises.over_lanes(pk::wave_size) / args.classes;
    const float loss = (highest - chosen) + log1pf(others + (own - 1.0f));
    const float smoothed = loss < pk::infinity() ? loss - args.smoothing * rise : loss;
    return {chosen, highest, others, others + own, smoothed, lowest == highest};
  }

  // Replaces each element x of the row's column `col` with make(first column of its run)(x, col).
  template <class F> static PK_DEVICE void rewrite(const pk::Tensor<T, 2>& matrix, int row, F make) {
    constexpr int at_once = 4, step = threads * Run::size;
    T* const start = matrix.at(row);
    const int cols = matrix.size[1];
    PK_ROLLED for (int first = pk::thread_index() * Run::size; first < cols; first += at_once * step) {
      Run runs[at_once];
      PK_UNROLL for (int n = 0; n < at_once; ++n)
        if (first + n * step < cols) runs[n] = pk::load_vector<Run::size>(start + first + n * step);
      PK_UNROLL for (int n = 0; n < at_once; ++n)
        if (const int col = first + n * step; col < cols) {
          const auto f = make(col);
          pk::store_vector(start + col, Run::of([&](int i) { return f(runs[n].as_float(i), col + i); }));
        }
    }
  }

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const int row = pk::block_index(), live = args.chunk.live(), from = args.order[row];
    const bool leads = pk::thread_index() == 0;
    if (row >= live) {
      if (leads) args.losses[from] = args.counts[from] = args.scales[row] = 0.0f;
      if (args.terms.data && row < pk::ceil_div(live, args.depth) * args.depth)
        for (int col = pk::thread_index() * Run::size; col < args.terms.size[1]; col += threads * Run::size)
          pk::store_vector(args.terms.at(row) + col, Run{});
      return;
    }

    const Row mine = summary(args, row);
    const float weight = (args.upstream.data ? *args.upstream.at(from) : 1.0f) * args.gain / mine.sum;
    const float scale = (C::folded ? weight : 1.0f) / (args.gain * (args.averages ? *args.chunk.count : 1));
    if (leads) args.losses[from] = mine.loss, args.counts[from] = 1.0f, args.scales[row] = scale;
    if (!args.terms.data) return;

    const int target = args.cols[row];
    const auto shift_at = [&](int col) { return *args.statistics.at(row, col / C::tile_cols, int(shift)); };
    if constexpr (C::folded) {
      if (!mine.tiles_agree)
        rewrite(args.terms, row, [&](int first) {
          return [factor = pk::exp(shift_at(first) - mine.shift)](float x, int) { return x * factor; };
        });
      if (args.rows.data) rewrite(args.rows, row, [&](int) { return [&](float x, int) { return x * scale; }; });
      pk::sync_block();
      if (leads && target >= 0) *args.terms.at(row, target) = pk::convert<T>(-mine.others);
    } else {
      const float for_all = args.smoothing / args.classes * mine.sum;
      // Of its two forms, the one with the smaller terms.
      const float own = pk::exp_of_difference(mine.chosen, mine.shift);
      const float at_target = args.smoothing < args.confidence ? pk::fma(args.smoothing, mine.sum, -mine.others)
                                                               : pk::fma(-args.confidence, mine.sum, own);
      const Softcap softcap(args.softcap);
      rewrite(args.terms, row, [&](int first) {
        const float own_shift = shift_at(first), factor = pk::exp_of_difference(own_shift, mine.shift);
        return [&, own_shift, factor](float gap, int col) {
          const float power = is_exact ? pk::exp(gap) : pk::exp2(gap * pk::log2_e);
          float gradient = ((col == target ? at_target : power * factor) - for_all) * weight;
          if (args.softcap > 0.0f) gradient *= softcap.slope(col == target ? mine.chosen : gap + own_shift);
          return col < args.classes ? gradient : 0.0f;
        };
      });
    }
  }
};

}  // namespace linear_loss
