// Merges attention over disjoint sets of keys: each part is weighted by its share of the whole softmax.
// A thread works out one part's weight, and has the others' from its neighbours.
//
// Parameters: INPUT, OUTPUT; RESIDUALS, if the parts have them; AT_ONCE, the parts that are loaded together;
// WIDTH, the neighbouring elements that a thread takes.
#include <portakern.h>

#include "careful_sum.h"
#include "merge/place.h"
#include "normaliser.h"
#include "short_run.h"

struct Args {
  pk::Tensor<const INPUT, 5> outs;             // [B, H, T, parts, D], with at least one part
  pk::Tensor<const float, 4> lses, residuals;  // [B, H, T, parts], and what rounding took from each
  pk::Tensor<OUTPUT, 4> out;
  pk::Tensor<float, 3> lse, residual;
  int log2_lanes;  // of the lanes that share a row, which are at least AT_ONCE

  static constexpr bool pk_waits_itself = true;
};

using Sum = CarefulSum<sizeof(OUTPUT) == 4>;
constexpr float no_keys = -1.0f;  // in place of a weight: such a part may hold anything

PK_KERNEL(merge_forward, Args, pk::NoShared, 128, 1) {
  const Place place = Place::among(args.lse, args.log2_lanes);
  const int parts = args.lses.size[3], cols = args.out.size[3], my_part = place.lane % AT_ONCE;

  PK_ROLLED for (int first_col = 0; first_col < pk::max(cols, 1); first_col += WIDTH << args.log2_lanes) {
    const int col = first_col + place.lane * WIDTH;
    const INPUT* value = place.in(args.outs, 0, col);
    const float *my_lse = place.in(args.lses, my_part), *my_residual = place.in(args.residuals, my_part);
    float top = -pk::infinity();
    Sum total = {}, sums[WIDTH] = {};

    PK_ROLLED for (int first = 0; first < parts; first += AT_ONCE) {
      pk::await_earlier_kernels();  // in here, or the compiler would wait first and work out the addresses after
      const bool has_part = first + my_part < parts;
      const float lse = has_part ? *my_lse : -pk::infinity(), residual = has_part && RESIDUALS ? *my_residual : 0.0f;
      my_lse += AT_ONCE * args.lses.stride[3], my_residual += AT_ONCE * args.residuals.stride[3];
      float values[AT_ONCE][WIDTH] = {};
      PK_UNROLL for (int n = 0; n < AT_ONCE; ++n, value += args.outs.stride[3])
        if (col < cols && n < parts - first) load_run<WIDTH>(values[n], value);

      const float highest = pk::max(top, pk::wave_reduce(lse, pk::Max{}, AT_ONCE));
      const float shrink = top == -pk::infinity() ? 1.0f : pk::exp(top - highest);
      top = highest, total.scale(shrink);
      PK_UNROLL for (Sum& sum : sums) sum.scale(shrink);

      const float share = RESIDUALS ? pk::exp(lse - top + residual) : pk::exp_of_difference(lse, top);
      const float my_weight = lse == -pk::infinity() ? no_keys : share;
      if (my_weight != no_keys) total.add(my_weight);
      PK_UNROLL for (int n = 0; n < AT_ONCE; ++n) {
        const float weight = pk::shuffle(my_weight, pk::lane_index() - my_part + n);
        if (weight != no_keys) PK_UNROLL for (int i = 0; i < WIDTH; ++i) sums[i].add(weight, values[n][i]);
      }
    }

    const Normaliser end = Normaliser::of(top, total.over_lanes(AT_ONCE));
    if (place.is_spare) continue;
    float merged[WIDTH];
    PK_UNROLL for (int i = 0; i < WIDTH; ++i) merged[i] = sums[i].value() * end.share;
    if (col < cols) store_run<WIDTH>(place.in(args.out, col), merged);
    if (col == 0) *place.in(args.lse) = end.lse;
    if (col == 0 && args.residual.data) *place.in(args.residual) = end.residual;
  }
}
