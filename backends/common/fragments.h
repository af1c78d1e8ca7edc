// pk::wmma over an Atom whose layout is known. The names and their meaning are CUDA's.
#pragma once

namespace pk {

// The K of the fragment shape 16 x 16 x K that this lowering has for T.
template <class T> constexpr int wmma_k = 16;

namespace wmma {

struct matrix_a {};
struct matrix_b {};
struct accumulator {};
struct row_major {};
struct col_major {};
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static_assert(is_same<T, half> || is_same<T, bfloat16> || is_same<T, int8>,
                "portable operands are pk::half, pk::bfloat16 or pk::int8");
  static_assert(M == 16 && N == 16 && K == wmma_k<T>, "the portable fragment shape is 16 x 16 x pk::wmma_k<T>");
  static_assert(is_same<Layout, row_major> || is_same<Layout, col_major>, "an operand needs a layout");
  static constexpr Side side = is_same<Use, matrix_a> ? Side::left : Side::right;
  static constexpr int num_elements = Atom::Operand<T, side>::size;
  using element_type = T;
  T x[num_elements];
};

template <int M, int N, int K, class T> struct fragment<accumulator, M, N, K, T, void> {
  static_assert(is_same<T, float> || is_same<T, int32>, "portable accumulators are float or int");
  static_assert(M == 16 && N == 16 && K == 16, "the portable fragment shape is 16 x 16 x pk::wmma_k<T>");
  static constexpr int num_elements = Atom::elements;
  using element_type = T;
  T x[num_elements];
};

template <class Fragment, class T> PK_DEVICE void fill_fragment(Fragment& f, T value) {
  PK_UNROLL for (int e = 0; e < f.num_elements; ++e) f.x[e] = convert<typename Fragment::element_type>(value);
}

template <class Use, int K, class T, class Layout>
PK_DEVICE void load_matrix_sync(fragment<Use, 16, 16, K, T, Layout>& f, const T* from, unsigned ldm) {
  constexpr bool k_major = is_same<Use, matrix_a> == is_same<Layout, row_major>;
  sync_wave();
  const auto operand = Atom(lane_index()).gather<T, Plain<decltype(f)>::side>([&](int line, int k) {
    return k_major ? from[line * uint64(ldm) + k % K] : from[k % K * uint64(ldm) + line];
  });
  PK_UNROLL for (int e = 0; e < f.num_elements; ++e) f.x[e] = operand[e];
  sync_wave();
}

template <int K, class T>
PK_DEVICE void load_matrix_sync(fragment<accumulator, 16, 16, K, T>& f, const T* from, unsigned ldm, layout_t layout) {
  const Atom atom(lane_index());
  const uint64 row_stride = layout == mem_row_major ? ldm : 1, col_stride = layout == mem_row_major ? 1 : ldm;
  sync_wave();
  PK_UNROLL for (int e = 0; e < f.num_elements; ++e) f.x[e] = from[atom.row(e) * row_stride + atom.col(e) * col_stride];
  sync_wave();
}

template <int K, class T>
PK_DEVICE void store_matrix_sync(T* to, const fragment<accumulator, 16, 16, K, T>& f, unsigned ldm, layout_t layout) {
  const Atom atom(lane_index());
  const uint64 row_stride = layout == mem_row_major ? ldm : 1, col_stride = layout == mem_row_major ? 1 : ldm;
  sync_wave();
  PK_UNROLL for (int e = 0; e < f.num_elements; ++e) to[atom.row(e) * row_stride + atom.col(e) * col_stride] = f.x[e];
  sync_wave();
}

template <int K, class T, class LayoutA, class LayoutB>
PK_DEVICE void mma_sync(fragment<accumulator, 16, 16, K, Sum<T>>& d, const fragment<matrix_a, 16, 16, K, T, LayoutA>& a,
                        const fragment<matrix_b, 16, 16, K, T, LayoutB>& b,
                        const fragment<accumulator, 16, 16, K, Sum<T>>& c) {
  const Atom atom(lane_index());
  // The int8 atom is twice as deep as the fragment, which therefore holds each element twice: drop one copy.
  const auto left = Atom::Operand<T, Side::left>::of(
      [&](int e) { return K == Atom::depth<T> || Atom::k<T, Side::left>(atom.lane, e) < K ? a.x[e] : T{}; });
  d = c;
  atom.mma(d.x, left, Atom::Operand<T, Side::right>::of([&](int e) { return b.x[e]; }));
}

}  // namespace wmma

// The row and column of each element x[e] of an accumulator fragment.
template <class Fragment> struct Coordinates {
  PK_DEVICE int row(int e) const { return Atom(lane_index()).row(e); }
  PK_DEVICE int col(int e) const { return Atom(lane_index()).col(e); }
};

}  // namespace pk
