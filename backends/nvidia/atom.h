// Block products with mma.sync: two instructions, for the left and right 8 columns.
#pragma once
#include "common/known_layout.h"

namespace pk {
namespace detail {

// Four neighbouring lanes share rows g and g + 8. An operand's four registers are its four quarters, in the
// order that the instruction wants them: down first on the left, along K first on the right.
struct MmaLayout {
  static constexpr int elements = 8, slots = 2, run = 2, first_sharer = 1, last_sharer = 2;
  static PK_DEVICE constexpr int slot(int e) { return e / 2 % 2; }
  static PK_DEVICE constexpr int first_element(int slot) { return 2 * slot; }
  static PK_DEVICE int row(uint32 lane, int e) { return lane / 4 + 8 * slot(e); }
  static PK_DEVICE int col(uint32 lane, int e) { return e / 4 * 8 + lane % 4 * 2 + e % 2; }

  template <Side S> static PK_DEVICE constexpr int line_half(int quarter) {
    return S == Side::left ? quarter % 2 : quarter / 2;
  }
  template <Side S> static PK_DEVICE constexpr int k_half(int quarter) {
    return S == Side::left ? quarter / 2 : quarter % 2;
  }

  template <class T, Side> static constexpr int count = 16 / sizeof(T);
  template <class T> static constexpr int operand_run = 4 / sizeof(T);
  template <class T, Side S> static PK_DEVICE int line(uint32 lane, int e) {
    return lane / 4 + 8 * line_half<S>(e / operand_run<T>);
  }
  template <class T, Side S> static PK_DEVICE int k(uint32 lane, int e) {
    return (4 * k_half<S>(e / operand_run<T>) + lane % 4) * operand_run<T> + e % operand_run<T>;
  }
};

template <Format> struct InputOf;  // floats go as bfloat16 terms
template <> struct InputOf<Format::f16> { static constexpr isa::Input value = isa::Input::f16; };
template <> struct InputOf<Format::bf16> { static constexpr isa::Input value = isa::Input::bf16; };
template <> struct InputOf<Format::s8> { static constexpr isa::Input value = isa::Input::s8; };
template <class T> constexpr isa::Input input_type = InputOf<format_of<T>>::value;

}  // namespace detail

struct Atom : detail::KnownLayoutAtom<detail::MmaLayout> {
  using KnownLayoutAtom::KnownLayoutAtom;
  static constexpr bool multiplies_float = false, left_lies_as_sums = true;

  // For ldmatrix, each group of eight lanes points at the rows of one quarter.
  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    using T = typename Tile::Element;
    static_assert(KMajor || sizeof(T) == 2, "int8 factors must have K along their rows");
    const int quarter = uint32(lane) / 8, row = uint32(lane) % 8;
    const int my_line = 8 * line_half<S>(quarter), my_k = vector_size<T> * k_half<S>(quarter);
    Operand<T, S> operand;
    isa::ldmatrix<!KMajor>(operand.word,
                           KMajor ? tile.at(line, k, my_line + row, my_k) : tile.at(k, line, my_k + row, my_line));
    return operand;
  }

  // Lines of 16 floats, held as sums are but for the order along K, which only both factors together can change.
  static constexpr bool loads_floats = true;
  template <class Tile> PK_DEVICE void load_floats(float (&block)[elements], const Tile& tile, int line, int k) const {
    const int quarter = uint32(lane) / 8, row = uint32(lane) % 8;
    PK_UNROLL for (int half = 0; half < 2; ++half) {
      uint32 words[4];
      isa::ldmatrix<false>(words, tile.at(line, k + 8 * half, quarter / 2 * 8 + row, quarter % 2 * 4));
      PK_UNROLL for (int e = 0; e < 4; ++e) block[4 * half + e] = bit_cast<float>(words[e]);
    }
  }

  template <class T, Side S, bool /*Exactly*/ = true>
  PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    return Operand<T, S>::of([&](int e) { return block[4 * k_half<S>(e / 2) + 2 * line_half<S>(e / 2) + e % 2]; });
  }

  static constexpr bool deals_pairs = true;
  static PK_DEVICE uint32 fma_of_pairs(uint32 a, uint32 b, uint32 c) { return isa::fma_bfloat2(a, b, c); }
  template <class F> static PK_DEVICE void deal_pairs(Operand<bfloat16, Side::left>& operand, F pair) {
    PK_UNROLL for (int w = 0; w < 4; ++w) operand.word[w] = pair(line_half<Side::left>(w), k_half<Side::left>(w));
  }

  template <class T, int N>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], const Vector<T, N>& a, const Vector<T, N>& b) const {
    isa::mma<detail::input_type<T>>(sum, a.word, b.word);
    isa::mma<detail::input_type<T>>(sum + 4, a.word, b.word + 2);
  }

  // Both factors are lines of 16 floats, held as sums are. The order of K is free, so no word changes its lane.
  static constexpr bool multiplies_tf32 = true;
  static PK_DEVICE void mma_tf32(float (&sum)[elements], const uint32* a, const uint32* b) {
    PK_UNROLL for (int k = 0; k < elements; k += 4) {
      const uint32 left[] = {a[k], a[k + 2], a[k + 1], a[k + 3]};
      isa::mma<isa::Input::tf32>(sum, left, b + k), isa::mma<isa::Input::tf32>(sum + 4, left, b + k + 2);
    }
  }
};

}  // namespace pk

#include "common/fragments.h"
