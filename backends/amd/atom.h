// Block products with MFMA (CDNA) and WMMA (RDNA 3 and 4).
//
// These instructions give each lane part of a *column* of the result. Swapping the factors makes it part of a row:
// row reductions then stay mostly within a lane, and an accumulator is already laid out as a left factor.
// The order of K within an operand is free so long as both factors agree, so a lane takes one contiguous run.
#pragma once
#include "common/known_layout.h"

namespace pk {
namespace detail {

// Lanes l, l + 16, ... share row l.
struct AmdLayout {
  static constexpr int sharers = wave_size / 16;
  // RDNA 3 wants whole operand lines in both half-waves, and deals them the columns of the result in turn.
  static constexpr bool duplicates = wave_size == 32 && PK_GENERATION == 3;

  static constexpr int elements = 16 / sharers, slots = 1, run = duplicates ? 1 : elements;
  static constexpr int first_sharer = 16, last_sharer = wave_size / 2;
  static PK_DEVICE constexpr int slot(int) { return 0; }
  static PK_DEVICE constexpr int first_element(int) { return 0; }
  static PK_DEVICE int row(uint32 lane, int) { return lane % 16; }
  static PK_DEVICE int col(uint32 lane, int e) { return duplicates ? 2 * e + lane / 16 : lane / 16 * elements + e; }

  template <class T, Side> static constexpr int count = 32 / sizeof(T) / (duplicates ? 1 : sharers);
  template <class T> static constexpr int operand_run = pk::min(count<T, Side::left>, vector_size<T>);
  template <class T, Side> static PK_DEVICE int line(uint32 lane, int) { return lane % 16; }
  template <class T, Side S> static PK_DEVICE int k(uint32 lane, int e) {
    return duplicates ? e : lane / 16 * count<T, S> + e;
  }
};

}  // namespace detail

struct Atom : detail::KnownLayoutAtom<detail::AmdLayout> {
  using KnownLayoutAtom::KnownLayoutAtom;
  static constexpr bool multiplies_float = false;

  // Neighbouring lanes take one column of 16 rows. If each moves 8 bytes or fewer, all 16 go at once, and no swizzle
  // of whole vectors could keep them apart. int8 tiles are only read, as operands; the others are stored from sums.
  template <class T>
  static constexpr int block_grain = pk::clamp<int>(is_same<T, int8> ? operand_run<T> : run * sizeof(T), 8, 16);
  // Across K, each 16 lanes read a row. Banks serve 32 lanes at once, so two rows or two tiles must take a half each.
  static constexpr int rows_apart = duplicates ? 0 : elements, tile_gap = 64;

  // CDNA's operands are 8 bytes a lane, and such loads reach only half of the banks. These fetch two at once.
  template <class T> static constexpr int wide_depth = depth<T> * sharers / 2;
  template <class Tile> PK_DEVICE auto load_wide(const Tile& tile, int line, int k) const {
    constexpr int width = vector_size<typename Tile::Element>;
    auto both = load_vector<width>(tile.at(line, k, uint32(lane) % 16, uint32(lane) / 16 * width));
    isa::keep_together(both.word);
    return both;
  }

  template <class T, Side S> PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    const auto mine = Vector<T, elements>::of([&](int e) { return block[e]; });
    if constexpr (duplicates) {
      Vector<T, elements> even, odd;
      PK_UNROLL for (int w = 0; w < mine.words; ++w) {
        const uint32 theirs = shuffle_xor(mine.word[w], 16);
        even.word[w] = lane < 16 ? mine.word[w] : theirs;
        odd.word[w] = lane < 16 ? theirs : mine.word[w];
      }
      return Operand<T, S>::of([&](int k) { return k % 2 ? odd[k / 2] : even[k / 2]; });
    } else {
      return mine;
    }
  }

  template <class T, int N>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], const Vector<T, N>& a, const Vector<T, N>& b) const {
    constexpr detail::Format format = detail::format_of<T>;
    static_assert(format != detail::Format::f32, "floats go as bfloat16 terms");
    constexpr bool halves = is_same<T, int8> && !(wave_size == 64 && PK_GENERATION >= 3);  // 16 at a time, not 32
    PK_UNROLL for (int w = 0; w < Vector<T, N>::words; w += Operand<T, Side::left>::words / (1 + halves)) {
      if constexpr (format == detail::Format::f16) isa::product_f16(sum, b.word + w, a.word + w);
      else if constexpr (format == detail::Format::bf16) isa::product_bf16(sum, b.word + w, a.word + w);
      else isa::product_i8(sum, b.word + w, a.word + w);
    }
  }
};

}  // namespace pk

#include "common/fragments.h"
