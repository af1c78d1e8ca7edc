// What is known of a row once it has been read, and how its sharers put theirs together.
#pragma once
#include "softmax/row.h"

namespace softmax {

// Good enough for a 16-bit result, and for a sum: what it loses grows only as the terms vanish.
PK_DEVICE float quick_exp_below(float x, float row_max) { return pk::exp2((x - row_max) * pk::log2_e); }

template <class Result> PK_DEVICE float exp_below(float x, float row_max) {
  return sizeof(Result) == 4 ? pk::exp_of_difference(x, row_max) : quick_exp_below(x, row_max);
}

template <class C> struct Summary {
  float row_max, row_sum;  // the highest score, and the sum of exp(score - row_max)
  float terms;             // the sum of the op's own

  // An fp32 result would show the rounding of each addition. Beside the bias a term rounds to a multiple of 2^-13:
  // those add up exactly, and what is left of them is small.
  static constexpr bool sums_finely = sizeof(typename C::Output) == 4;
  static constexpr float bias = 1024.0f;

  static PK_DEVICE Summary of_nothing() { return {-pk::infinity(), 0.0f, 0.0f}; }

  // Keeps -inf - (-inf) out of the sum.
  PK_DEVICE float base() const { return row_max == -pk::infinity() ? 0.0f : row_max; }

  PK_DEVICE void raise_to(float higher) {
    const float before = row_max;
    row_max = higher;
    row_sum *= quick_exp_below(before, base());
  }

  PK_DEVICE void merge(Summary other) {
    raise_to(pk::max(row_max, other.row_max));
    other.raise_to(row_max);
    row_sum += other.row_sum, terms += other.terms;
  }

  template <class Op, class... Batches> PK_DEVICE void add(const Op& op, const Batches&... batches) {
    if constexpr (Op::exponentiates) {
      float highest = row_max;
      (batches.for_each([&](float a, float b) { highest = pk::max(highest, op.score(a, b)); }), ...);
      raise_to(highest);
      const float below = base();
      const auto weight = [&](float a, float b) { return quick_exp_below(op.score(a, b), below); };
      if constexpr (sums_finely) {
        float biased = bias, fine = 0.0f;
        const auto add_weight = [&](float a, float b) {
          const float term = weight(a, b), before = biased;
          biased += term;
          fine += term - (biased - before);
        };
        (batches.for_each(add_weight), ...);
        row_sum += (biased - bias) + fine;
      } else {
        row_sum += (batches.sum(weight) + ...);
      }
    }
    if constexpr (Op::sums) terms += (batches.sum([&](float a, float b) { return op.term(a, b); }) + ...);
  }

  template <class Op> PK_DEVICE void share_in_wave(int lanes) {
    if constexpr (Op::exponentiates) {
      raise_to(pk::wave_reduce(row_max, pk::Max{}, lanes));
      const float coarse = sums_finely ? (row_sum + bias) - bias : row_sum, fine = row_sum - coarse;
      row_sum = pk::wave_reduce(coarse, pk::Add{}, lanes);
      if constexpr (sums_finely) row_sum += pk::wave_reduce(fine, pk::Add{}, lanes);
    }
    if constexpr (Op::sums) terms = pk::wave_reduce(terms, pk::Add{}, lanes);
  }
};

template <class C> struct alignas(16) Exchange {
  Summary<C> in_block[C::across ? C::threads : C::threads / pk::wave_size], in_cluster[C::cluster];
};

// Gives all of a block's lanes in one row the summary of them all.
template <class Op, class C>
PK_DEVICE void share_in_block(Summary<C>& mine, const Rows<C>& rows, const Place<C>& place, Exchange<C>& through) {
  const pk::uint32 thread = pk::thread_index();
  if constexpr (C::across) {
    if (place.lanes == 1) return;
    for (int half = place.lanes / 2; half > 0; half /= 2) {
      if (place.lane >= half && place.lane < 2 * half) through.in_block[thread] = mine;
      pk::sync_block();
      if (place.lane < half) mine.merge(through.in_block[thread + (half << rows.log2_rows)]);
    }
    if (place.lane == 0) through.in_block[thread] = mine;
    pk::sync_block();
    mine = through.in_block[place.row_in_block];
  } else {
    mine.template share_in_wave<Op>(place.lanes);
    if (place.lanes <= pk::wave_size) return;
    const int wave = thread / pk::wave_size, lane = thread % pk::wave_size, waves = place.lanes / pk::wave_size;
    if (lane == 0) through.in_block[wave] = mine;
    pk::sync_block();
    mine = through.in_block[(wave & -waves) + (lane & (waves - 1))];
    mine.template share_in_wave<Op>(waves);
  }
}

}  // namespace softmax
