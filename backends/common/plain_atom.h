// Block products in ordinary arithmetic, for targets without a matrix unit.
#pragma once
#include "common/known_layout.h"

namespace pk {
namespace detail {

// sum + the dot product of 16 signed bytes with 16 others.
PK_DEVICE int add_dot(int sum, const uint32* a, const uint32* b) {
#if defined(PK_HAS_BYTE_DOT)
  PK_UNROLL for (int w = 0; w < 4; ++w) sum = dot_of_bytes(a[w], b[w], sum);
#else
  int8 left[16], right[16];  // as arrays, which compilers turn into SIMD
  PK_MEMCPY(left, a, 16), PK_MEMCPY(right, b, 16);
  PK_UNROLL for (int i = 0; i < 16; ++i) sum += left[i] * right[i];
#endif
  return sum;
}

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
  static constexpr int rows_apart = elements % 16, tile_gap = 64;  // each 16 lanes read their own lines

  template <class T, Side S, bool /*Exactly*/ = true>
  PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    static_assert(S == Side::left, "only left factors come from registers here");
    const auto mine = Vector<T, elements>::of([&](int e) { return block[e]; });
    Operand<T, S> whole_row;
    PK_UNROLL for (int w = 0; w < whole_row.words; ++w)
      whole_row.word[w] = shuffle(mine.word[w % mine.words], w / mine.words * 16 + row(0));
    return whole_row;
  }

  // A lane's share of a right factor would fill its registers, so that is read piece by piece as it is multiplied.
  template <class Tile, bool KMajor> struct InPlace {
    const Tile& tile;
    int line, k;
  };

  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    if constexpr (S == Side::right) return InPlace<Tile, KMajor>{tile, line, k};
    else return KnownLayoutAtom::load<S, KMajor>(tile, line, k);
  }

  template <class T, int Depth, class Tile, bool KMajor>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], Vector<T, Depth> a, const InPlace<Tile, KMajor>& b) const {
    constexpr int width = KMajor ? vector_size<T> : min(vector_size<T>, +elements);
    const int first_line = b.line + PlainLayout::col(opaque(lane), 0);
    PK_UNROLL for (uint32& word : a.word) word = opaque(word);  // or it would be kept unpacked for the next block
    // Floats join a large total once, or it would be rounded for each of them.
    constexpr bool adds_once = is_same<T, float>;
    Sum<T> block[elements] = {}, *const to = adds_once ? block : sum;
    PK_UNROLL for (int e = 0; e < elements; e += KMajor ? 1 : width) {
      PK_UNROLL for (int i = 0; i < Depth; i += KMajor ? width : 1) {
        const auto run =
            load_vector<width>(KMajor ? b.tile.at(first_line + e, b.k + i) : b.tile.at(b.k + i, first_line + e));
        if constexpr (is_same<T, int8> && KMajor) to[e] = detail::add_dot(to[e], a.word + i / 4, run.word);
        else
          PK_UNROLL for (int n = 0; n < width; ++n) to[KMajor ? e : e + n] += product(a, KMajor ? i + n : i, run, n);
      }
      if constexpr (adds_once) PK_UNROLL for (int n = 0; n < (KMajor ? 1 : width); ++n) sum[e + n] += block[e + n];
    }
    PK_UNROLL for (auto& x : sum) x = bit_cast<Sum<T>>(opaque(bit_cast<uint32>(x)));  // done before the next begins
  }

  template <class T, int Depth>
  PK_DEVICE void mma(Sum<T> (&sum)[elements], const Vector<T, Depth>& a, const Vector<T, Depth * elements>& b) const {
    PK_UNROLL for (int e = 0; e < elements; ++e)
      PK_UNROLL for (int i = 0; i < Depth; ++i) sum[e] += product(a, i, b, e * Depth + i);
  }

 private:
  template <class T, int M, int N>
  static PK_DEVICE Sum<T> product(const Vector<T, M>& a, int i, const Vector<T, N>& b, int j) {
    if constexpr (is_same<T, int8>) return a[i] * b[j];
    else return a.as_float(i) * b.as_float(j);
  }
};

}  // namespace pk

#include "common/fragments.h"
