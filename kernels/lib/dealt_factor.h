// A left factor of lib/weights.h that goes from global memory to the matrix unit by way of registers alone.
//
// The matrix unit wants neighbouring columns in different lanes, while a lane decodes best 32 neighbours that share a
// scale. The order of K is free if both factors agree, so the right factor must have its column k at dealt_col(k).
#pragma once
#include "lib/factors.h"

namespace pk {

constexpr int dealt_span = 2 * WeightRun::size;

// Of each four elements, a lane takes the even ones first, since one mask parts those bytes from the odd ones.
// The order 0, 2, 1, 3 is a table, as compilers turn its arithmetic into a reversal of two bits, which SPIR-V lacks.
PK_DEVICE constexpr uint32 dealt_order(uint32 n) { return n / 4 * 4 + (0xd8u >> n % 4 * 2 & 3); }

// It stays within the same 128 columns.
PK_DEVICE uint32 dealt_col(uint32 k) {
  constexpr uint32 round = dealt_span * Dealing::seats;
  return k / round * round + Dealing::col(k % round / dealt_span, dealt_order(k % dealt_span));
}

// Depth is a multiple of 128, and divides Ahead: lines are asked into the cache that many elements at a time.
// Line scales are left to the epilogue.
template <class Weights, class T, int Lines, int Depth, int Ahead> struct DealtFactor {
  using Element = T;
  using Source = Weights;
  using Rings = RingList<>;
  static constexpr int lines = Lines, depth = Depth, planes = 1, block = 0;
  static constexpr bool converts = true;
  static constexpr int parts = Depth / (WeightRun::size * Dealing::seats);  // each has one run for each seat

  // For all of a block's threads, which need not have waited for earlier kernels.
  static PK_DEVICE void prefetch(const Source& weights, int first_line, int k) {
    PK_ROLLED for (int n = thread_index(); n < 4 * min(Lines, weights.lines() - first_line); n += block_size())
      weights.template prefetch<Ahead, 4>(first_line + n / 4, k, n % 4);
  }

  // A lane's share of one step, and of the next on its way.
  template <class TeamType> class Decoder {
    static constexpr int runs = Weights::runs, slots = Lines / 16 / TeamType::waves * Dealing::slots;

    struct Step { typename Weights::template Loaded<runs> loaded[parts / runs][slots]; };

    // Of this lane's run in that part of a step.
    PK_DEVICE uint32 col(uint32 k, int part) const {
      return k + (part / 2 * Dealing::seats + seat_) * dealt_span + part % 2 * WeightRun::size;
    }

    // What lies past an end is loaded from the end: the right factor is zero there, or the result is not written.
    PK_DEVICE void fetch(uint32 k) {
      PK_UNROLL for (int part = 0; part < parts; part += runs) {
        const int own = min(int(col(k, part)), line_[0].depth() - runs * WeightRun::size);
        PK_UNROLL for (int slot = 0; slot < slots; ++slot)
          next_.loaded[part / runs][slot] = line_[slot].template load<runs>(0, own);
      }
    }

    PK_DEVICE void prefetch(uint32 k) const {
      PK_UNROLL for (const Weights& line : line_) line.template prefetch<Ahead, Dealing::seats>(0, k, seat_);
    }

    // Seven bits under the exponent of 128 stand for 128 more than they are, and the eighth for as much again.
    // Values are taken from their middle, so that the scale and the offset lose no more in rounding than an element.
    template <class Run> PK_DEVICE uint32 pair(const Run& run, int n) const {
      constexpr uint32 both = 0x10001u, exponent = 0x4300 * both, minus_one = 0xbf80 * both;
      const auto twice = [](float x) { return Vector<bfloat16, 2>::of([&](int) { return x; }).word[0]; };
      const auto bytes = run.values.word[n / 2] >> n % 2 * 8;
      const auto raised = [&](uint32 mask) { return (bytes & mask * both) | exponent_; };
      const auto excess = Weights::middle ? exponent + Weights::middle * both : raised(0x80);
      const auto whole = Dealing::fma(excess, minus_one, raised(0x7f));
      if (!Weights::has_scale) return whole;
      return Dealing::fma(whole, twice(run.scale), twice(fma(float(Weights::middle), run.scale, run.offset)));
    }

    const uint32 seat_;
    // An instruction has room for only one constant, so the compiler must not see that this is one.
    const uint32 exponent_;
    Weights line_[slots];
    uint32 first_;
    Step now_, next_;

   public:
    PK_DEVICE Decoder(const TeamType& team, const Weights& weights, int group, int first_line)
        : seat_(team.seat() % uint32(Dealing::seats)), exponent_(opaque(0x43004300u | uint32(weights.lines()) >> 31)) {
      PK_UNROLL for (int slot = 0; slot < slots; ++slot)
        line_[slot] = weights.line(group, min(first_line + team.dealt_row(slot), weights.lines() - 1));
    }

    PK_DEVICE void start(uint32 k) { fetch(first_ = k), prefetch(k); }

    template <int Part, class Operand> PK_DEVICE void deal(const TeamType& team, Operand& operand, uint32 k) {
      constexpr int width = Depth / parts;
      if (Part == 0) now_ = next_, fetch(k + Depth);
      if (Part == 0 && (k - first_) % Ahead == 0) prefetch(k + Ahead);
      WeightRun run[slots];
      PK_UNROLL for (int slot = 0; slot < slots; ++slot)
        run[slot] = Weights::decode(now_.loaded[Part / runs][slot], col(k, Part / runs * runs), Part % runs);
      if constexpr (Dealing::in_pairs && is_same<T, bfloat16>)
        team.template deal_pairs<Part * width, width>(operand, [&](int slot, int n) { return pair(run[slot], n); });
      else
        team.template deal<Part * width, width>(operand, [&](int slot, int n) {
          const int i = dealt_order(n);
          return sizeof(T) == 2 ? run[slot].template roughly<Weights::middle>(i) : run[slot][i];
        });
    }
  };
};

}  // namespace pk
