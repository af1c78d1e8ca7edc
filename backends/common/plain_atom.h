// Block products in ordinary arithmetic, for targets without a matrix unit.
#pragma once
#include "common/known_layout.h"

namespace pk {
namespace detail {

// A lane sums a run of one row. It needs that row of the left factor and those columns of the right one.
struct PlainLayout {
  static_assert(wave_size >= 16 && wave_size <= 64, "a wave has 16 to 64 lanes");
  static constexpr int elements = 256 / wave_size, slots = 1, run = elements;
  static constexpr int first_sharer = 16, last_sharer = wave_size / 2;
  static PK_DEVICE constexpr int slot(int) { return 0; }
  static PK_DEVICE constexpr int first_element(int) { return 0; }
  static PK_DEVICE int row(uint32 lane, int) { return lane % 16; }
  static PK_DEVICE int col(uint32 lane, int e) { return lane / 16 * elements + e; }

  template <class T> static constexpr int line_length = sizeof(T) == 1 ? 32 : 16;
  template <class T, Side S> static constexpr int count = line_length<T> * (S == Side::left ? 1 : elements);
  template <class T> static constexpr int operand_run = vector_size<T>;
  template <class T, Side S> static PK_DEVICE int line(uint32 lane, int e) {
    return S == Side::left ? row(lane, 0) : col(lane, e / line_length<T>);
  }
  template <class T, Side> static PK_DEVICE int k(uint32, int e) { return e % line_length<T>; }
};

}  // namespace detail

struct Atom : detail::KnownLayoutAtom<detail::PlainLayout> {
  using KnownLayoutAtom::KnownLayoutAtom;
  static constexpr bool multiplies_float = true;

  template <class T, Side S> PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    static_assert(S == Side::left, "only left factors come from registers here");
    const auto mine = Vector<T, elements>::of([&](int e) { return block[e]; });
    Operand<T, S> whole_row;
    PK_UNROLL for (int w = 0; w < whole_row.words; ++w)
      whole_row.word[w] = shuffle(mine.word[w % mine.words], w / mine.words * 16 + row(0));
    return whole_row;
  }

  template <class T, int Depth>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], const Vector<T, Depth>& a, const Vector<T, Depth * elements>& b) const {
    PK_UNROLL for (int e = 0; e < elements; ++e)
      PK_UNROLL for (int i = 0; i < Depth; ++i) {
        if constexpr (is_same<T, int8>) sum[e] += a[i] * b[e * Depth + i];
        else sum[e] += a.as_float(i) * b.as_float(e * Depth + i);
      }
  }
};

}  // namespace pk

#include "common/fragments.h"
