// Merges attention over disjoint sets of keys: each part is weighted by its share of the whole softmax.
// A thread works out one part's weight, and has the others' from its neighbours.
//
// Config: Input, Output; residuals, if the parts have them; at_once, the parts that are loaded together;
// width, the neighbouring elements that a thread takes; groups, of at_once lanes each, that share many parts out.
#pragma once
#include "attention/merge_place.h"
#include "lib/compensated_sum.h"
#include "lib/normalizer.h"
#include "lib/short_run.h"

namespace attention {

template <class C> struct Merge {
  using Input = typename C::Input;
  using Output = typename C::Output;
  static constexpr int threads = C::groups > 1 ? C::groups * C::at_once : 128, resident = 1;

  struct OfGroups {
    float row_max[C::groups], row_sum[C::groups], sums[C::groups][C::width][C::at_once];
  };
  using Shared = pk::Select<(C::groups > 1), OfGroups, pk::NoShared>;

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
  static constexpr int in_round = C::groups * C::at_once;
  static constexpr float no_keys = -1.0f;  // in place of a weight: such a part may hold anything

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const auto place = MergePlace::among(args.lse, args.log2_lanes, threads / C::groups);
    const int group = C::groups > 1 ? pk::thread_index() / C::at_once : 0, skipped = group * C::at_once;
    const int parts = args.lses.size[3], cols = args.out.size[3], my_part = place.lane % C::at_once;

    PK_ROLLED for (int first_col = 0; first_col < pk::max(cols, 1); first_col += C::width << args.log2_lanes) {
      const int col = first_col + place.lane * C::width;
      const Input* value = place.in(args.outs, skipped, col);
      const float* my_lse = place.in(args.lses, skipped + my_part);
      const float* my_residual = place.in(args.residuals, skipped + my_part);
      float row_max = -pk::infinity();
      Sum row_sum = {}, sums[C::width] = {};

      PK_ROLLED for (int first = skipped; first - skipped < parts; first += in_round) {
        pk::await_earlier_kernels();  // in here, or the compiler would wait first and work out the addresses after
        const bool has_part = first + my_part < parts;
        const float lse = has_part ? *my_lse : -pk::infinity();
        const float residual = has_part && C::residuals ? *my_residual : 0.0f;
        my_lse += in_round * args.lses.stride[3], my_residual += in_round * args.residuals.stride[3];
        float values[C::at_once][C::width] = {};
        PK_UNROLL for (int n = 0; n < C::at_once; ++n, value += args.outs.stride[3])
          if (col < cols && n < parts - first) pk::load_run<C::width>(values[n], value);
        value += (in_round - C::at_once) * args.outs.stride[3];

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

      float total = row_sum.over_lanes(C::at_once), merged[C::width];
      PK_UNROLL for (int i = 0; i < C::width; ++i) merged[i] = sums[i].value();
      if constexpr (C::groups > 1) join_groups(shared, group, my_part, row_max, total, merged);
      if (place.is_spare || group > 0) continue;
      const auto end = pk::Normalizer::of(row_max, total);
      PK_UNROLL for (float& x : merged) x *= end.factor;
      if (col < cols) pk::store_run<C::width>(place.in(args.out, col), merged);
      if (col == 0) *place.in(args.lse) = end.lse;
      if (col == 0 && args.residual.data) *place.in(args.residual) = end.residual;
    }
  }

 private:
  // Gives the first group the whole row's.
  static PK_DEVICE void join_groups(OfGroups& all, int group, int lane, float& row_max, float& row_sum,
                                    float (&sums)[C::width]) {
    pk::sync_block();  // earlier columns' have been read
    if (lane == 0) all.row_max[group] = row_max, all.row_sum[group] = row_sum;
    PK_UNROLL for (int i = 0; i < C::width; ++i) all.sums[group][i][lane] = sums[i];
    pk::sync_block();
    if (group > 0) return;
    PK_UNROLL for (float own : all.row_max) row_max = pk::max(row_max, own);
    Sum total = {}, totals[C::width] = {};
    PK_UNROLL for (int n = 0; n < C::groups; ++n) {
      const float weight = all.row_max[n] == -pk::infinity() ? 0.0f : pk::exp(all.row_max[n] - row_max);
      total.add(weight, all.row_sum[n]);
      PK_UNROLL for (int i = 0; i < C::width; ++i) totals[i].add(weight, all.sums[n][i][lane]);
    }
    row_sum = total.value();
    PK_UNROLL for (int i = 0; i < C::width; ++i) sums[i] = totals[i].value();
  }
};

}  // namespace attention
