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

  // A swizzled address is no constant offset from another, so each would be kept in a register across the main loop.
  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    int anew = lane;
    if constexpr (!duplicates) isa::pin(anew);  // whole lines need few addresses
    return KnownLayoutAtom(anew & (wave_size - 1)).template load<S, KMajor>(tile, line, k);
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
    if constexpr (is_same<T, half>) {
      isa::product_f16(sum, b.word, a.word);
    } else if constexpr (is_same<T, bfloat16>) {
      isa::product_bf16(sum, b.word, a.word);
    } else {
      constexpr int words = Vector<T, N>::words;
      constexpr bool takes_32 = wave_size == 64 && PK_GENERATION >= 3;  // the others take 16 at a time
      PK_UNROLL for (int w = 0; w < words; w += takes_32 ? words : words / 2)
        isa::product_i8(sum, b.word + w, a.word + w);
    }
  }
};

}  // namespace pk

#include "common/fragments.h"
