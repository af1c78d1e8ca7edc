// Merges attention over disjoint sets of keys: each part is weighted by its share of the whole softmax.
// A thread works out one part's weight, and has the others' from its neighbours.
//
// Config: Input, Output; residuals, if the parts have them; at_once, the parts that are loaded together;
// width, the neighbouring elements that a thread takes.
#pragma once
#include "attention/merge_place.h"
#include "lib/compensated_sum.h"
#include "lib/online_softmax.h"
#include "lib/short_run.h"

namespace attention {

template <class C> struct Merge {
  using Input = typename C::Input;
  using Output = typename C::Output;
  using Shared = pk::NoShared;
  static constexpr int threads = 128, resident = 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Input, 5> outs;             // [B, H, T, parts, D], with at least one part
      pk::Tensor<const float, 4> lses, residuals;  // [B, H, T, parts], and what rounding took from each
      pk::Tensor<Output, 4> out;
      pk::Tensor<float, 3> lse, residual;
      int log2_lanes;  // of the lanes that share a row, which are at least at_once
    )
    static constexpr bool pk_starts_early = true;
  };

  using Sum = pk::CompensatedSum<sizeof(Output) == 4>;
  static constexpr float no_keys = -1.0f;  // in place of a weight: such a part may hold anything

  static PK_DEVICE void run(const Args& args, Shared&) {
    const auto place = MergePlace::among(args.lse, args.log2_lanes);
    const int parts = args.lses.size[3], cols = args.out.size[3], my_part = place.lane % C::at_once;

    PK_ROLLED for (int first_col = 0; first_col < pk::max(cols, 1); first_col += C::width << args.log2_lanes) {
      const int col = first_col + place.lane * C::width;
      const Input* value = place.in(args.outs, 0, col);
      const float *my_lse = place.in(args.lses, my_part), *my_residual = place.in(args.residuals, my_part);
      float row_max = -pk::infinity();
      Sum row_sum = {}, sums[C::width] = {};

      PK_ROLLED for (int first = 0; first < parts; first += C::at_once) {
        pk::await_earlier_kernels();  // in here, or the compiler would wait first and work out the addresses after
        const bool has_part = first + my_part < parts;
        const float lse = has_part ? *my_lse : -pk::infinity();
        const float residual = has_part && C::residuals ? *my_residual : 0.0f;
        my_lse += C::at_once * args.lses.stride[3], my_residual += C::at_once * args.residuals.stride[3];
        float values[C::at_once][C::width] = {};
        PK_UNROLL for (int n = 0; n < C::at_once; ++n, value += args.outs.stride[3])
          if (col < cols && n < parts - first) pk::load_run<C::width>(values[n], value);

        const float highest = pk::max(row_max, pk::wave_reduce(lse, pk::Max{}, C::at_once));
        const float scores_scale = row_max == -pk::infinity() ? 1.0f : pk::exp(row_max - highest);
        row_max = highest, row_sum.scale(scores_scale);
        PK_UNROLL for (Sum& sum : sums) sum.scale(scores_scale);

        const float share = C::residuals ? pk::exp(lse - row_max + residual) : pk::exp_of_difference(lse, row_max);
        const float my_weight = lse == -pk::infinity() ? no_keys : share;
        if (my_weight != no_keys) row_sum.add(my_weight);
        PK_UNROLL for (int n = 0; n < C::at_once; ++n) {
          const float weight = pk::shuffle(my_weight, pk::lane_index() - my_part + n);
          if (weight != no_keys) PK_UNROLL for (int i = 0; i < C::width; ++i) sums[i].add(weight, values[n][i]);
        }
      }

      const auto end = pk::Normalizer::of(row_max, row_sum.over_lanes(C::at_once));
      if (place.is_spare) continue;
      float merged[C::width];
      PK_UNROLL for (int i = 0; i < C::width; ++i) merged[i] = sums[i].value() * end.factor;
      if (col < cols) pk::store_run<C::width>(place.in(args.out, col), merged);
      if (col == 0) *place.in(args.lse) = end.lse;
      if (col == 0 && args.residual.data) *place.in(args.residual) = end.residual;
    }
  }
};

}  // namespace attention
