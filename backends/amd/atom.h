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
  static constexpr bool multiplies_float = false, left_lies_as_sums = !duplicates;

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
    return load_vector<width>(tile.at(line, k, uint32(lane) % 16, uint32(lane) / 16 * width));
  }

  // For a wide operand, just before its first product.
  template <class T, int N> static PK_DEVICE void keep_whole(Vector<T, N>& operand) {
    if constexpr (!multiplies_deeply) isa::keep_together(operand.word);
  }

  // A lane has a run of each row, so that CDNA's stores fill whole sectors, and its LDS is left for tiles.
  static constexpr bool writes_directly = wave_size == 64;

  // CDNA 4 multiplies two operands' depth at once, and transposes as it reads.
  static constexpr bool multiplies_deeply = wave_size == 64 && PK_GENERATION >= 4;
  // Elsewhere, a lane reads neighbouring columns in one access, and gives each to a different block.
  // RDNA 3's operands are twice as large, and four would not fit in its registers.
  template <class T> static constexpr int most_weave = sizeof(T) != 2 || multiplies_deeply ? 1 : duplicates ? 2 : 4;

  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
#if PK_WAVE_SIZE == 64 && PK_GENERATION >= 4
    if constexpr (!KMajor && sizeof(typename Tile::Element) == 2) {
      Operand<typename Tile::Element, S> operand;
      isa::read_transposed(operand.word, tile.at_step(k, line, uint32(lane) / 4, uint32(lane) % 4 * 4));
      return operand;
    } else
#endif
      return KnownLayoutAtom::load<S, KMajor>(tile, line, k);
  }

  // What the right operands of Weave blocks from `col` on are made of: block j has columns j, j + Weave, ...
  template <class T, int Weave> struct Woven {
    static constexpr int rows = count<T, Side::right>;
    Vector<T, Weave> row[rows];

    PK_DEVICE Operand<T, Side::right> operator[](int j) const {
      Operand<T, Side::right> operand;
      PK_UNROLL for (int w = 0; w < operand.words; ++w)
        operand.word[w] = isa::pair_of_halves(row[2 * w].word[j / 2], row[2 * w + 1].word[j / 2], j % 2);
      return operand;
    }
  };

  template <int Weave, class Tile> PK_DEVICE auto load_woven(const Tile& tile, int col, int k) const {
    using T = typename Tile::Element;
    const int first = AmdLayout::k<T, Side::right>(lane, 0), mine = uint32(lane) % 16 * Weave;
    Woven<T, Weave> woven;
    PK_UNROLL for (int e = 0; e < woven.rows; ++e)
      woven.row[e] = load_vector<Weave>(tile.at_step(k + e, col, first, mine));
    return woven;
  }

  // Left to itself, the compiler would read each operand just before its product, and wait for it.
  static constexpr int words_ahead = 12;
  static PK_DEVICE void keep_order() { isa::keep_order(); }

  // Ends one block's product of floats before the next begins. RDNA lacks the registers for several blocks' terms.
  static PK_DEVICE void settle(float (&sum)[elements]) {
    if constexpr (wave_size == 32) {
      PK_UNROLL for (float& x : sum) x = bit_cast<float>(opaque(bit_cast<uint32>(x)));
      keep_order();
    }
  }

  // While one wave of a SIMD multiplies, it goes first, and the other fills the gaps with its loads and arithmetic.
  template <class F> static PK_DEVICE void in_turn(F multiply) {
    isa::set_priority<1>();
    multiply();
    isa::set_priority<0>();
  }

  // For a factor. Without an instruction for bfloat16, ties go away from zero, since to even would take twice as long.
  template <class T> static PK_DEVICE Vector<T, elements> rounded_quickly(const float (&block)[elements]) {
    auto mine = Vector<T, elements>::of([&](int e) { return block[e]; });
    if constexpr (is_same<T, bfloat16> && !multiplies_deeply)
      PK_UNROLL for (int w = 0; w < mine.words; ++w)
        mine.word[w] = isa::pair_of_halves(nudged(block[2 * w]), nudged(block[2 * w + 1]), true);
    return mine;
  }

  template <class T, Side S, bool Exactly = true>
  PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    const auto mine = Exactly ? Vector<T, elements>::of([&](int e) { return block[e]; }) : rounded_quickly<T>(block);
    if constexpr (duplicates) {
      static_assert(sizeof(T) == 2, "factors from registers are 16-bit");
      Operand<T, S> whole;
      PK_UNROLL for (int w = 0; w < mine.words; ++w) {
        const uint32 theirs = shuffle_xor(mine.word[w], 16);
        const uint32 even = lane < 16 ? mine.word[w] : theirs, odd = lane < 16 ? theirs : mine.word[w];
        whole.word[2 * w] = isa::pair_of_halves(even, odd, false);
        whole.word[2 * w + 1] = isa::pair_of_halves(even, odd, true);
      }
      return whole;
    } else {
      return mine;
    }
  }

  template <class T, int N>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], const Vector<T, N>& a, const Vector<T, N>& b) const {
    constexpr detail::Format format = detail::format_of<T>;
    static_assert(format != detail::Format::f32, "floats go as bfloat16 terms");
#if PK_WAVE_SIZE == 64 && PK_GENERATION >= 4
    if constexpr (Vector<T, N>::words == 4) {
      if constexpr (format == detail::Format::f16) return isa::deep_product_f16(sum, b.word, a.word);
      else if constexpr (format == detail::Format::bf16) return isa::deep_product_bf16(sum, b.word, a.word);
      else return isa::deep_product_i8(sum, b.word, a.word);
    }
#endif
    constexpr bool halves = is_same<T, int8> && !(wave_size == 64 && PK_GENERATION >= 3);  // 16 at a time, not 32
    PK_UNROLL for (int w = 0; w < Vector<T, N>::words; w += Operand<T, Side::left>::words / (1 + halves)) {
      if constexpr (format == detail::Format::f16) isa::product_f16(sum, b.word + w, a.word + w);
      else if constexpr (format == detail::Format::bf16) isa::product_bf16(sum, b.word + w, a.word + w);
      else isa::product_i8(sum, b.word + w, a.word + w);
    }
  }

#if PK_WAVE_SIZE == 64 && PK_GENERATION == 3
  // Both factors are lines of 16 floats, held as sums are. Only CDNA 3 has the instruction.
  static constexpr bool multiplies_tf32 = true;
  static PK_DEVICE void mma_tf32(float (&sum)[elements], const uint32* a, const uint32* b) {
    isa::product_tf32(sum, b, a), isa::product_tf32(sum, b + 2, a + 2);
  }
#endif

 private:
  // Half of a bfloat16's last place further from zero, so that cutting it short rounds. Infinity and NaN stay.
  static PK_DEVICE uint32 nudged(float x) {
    return bit_cast<uint32>(fma(bit_cast<float>(bit_cast<uint32>(x) & 0xff800000u), 0x1p-8f, x));
  }
};

}  // namespace pk

#include "common/fragments.h"
