// A stand-in for a vendor's wmma library. It keeps that interface's promises and no others:
// each kind of fragment has a scrambled layout of its own, and misaligned loads fail.
#pragma once
#include "host/matrix_model.h"

namespace pk {

constexpr int vendor_int8_k = wave_size == 64 ? 32 : 16;

namespace vendor_wmma {

struct matrix_a {};
struct matrix_b {};
struct accumulator {};
struct row_major {};
struct col_major {};
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static_assert(M == 16 && N == 16 && K == (is_same<T, int8> || is_same<T, int32> ? vendor_int8_k : 16),
                "the portable fragment shape is 16 x 16 x pk::wmma_k<T>");
  static_assert(PK_MULTIPLIES_BFLOAT16 || !is_same<T, bfloat16>, "this target's library has no bfloat16 fragments");
  static constexpr int rows = is_same<Use, matrix_b> ? K : M, cols = is_same<Use, matrix_a> ? K : N;
  static constexpr int num_elements = rows * cols / wave_size;
  using element_type = T;
  T x[num_elements];

  // Multiplying by an odd number permutes the indices, and so does folding the high bits into the low ones.
  static constexpr int index(int lane, int e) {
    constexpr int odd = 37 + 14 * is_same<Use, matrix_a> + 52 * is_same<Use, matrix_b> + 6 * is_same<Layout, col_major>;
    const int mixed = ((lane * num_elements + e) * odd + 11) % (rows * cols);
    return mixed ^ mixed >> 5;
  }
  static constexpr int row(int lane, int e) { return index(lane, e) / cols; }
  static constexpr int col(int lane, int e) { return index(lane, e) % cols; }
};

// Calls f(the fragment's element, the one in memory).
template <class Fragment, class T, class F>
void transfer(Fragment& fragment, T* memory, uint64 ldm, bool by_rows, F f) {
  host::require(is_aligned(memory, 32) && ldm * sizeof(T) % 16 == 0, "wmma needs a 32-byte base and 16-byte strides");
  sync_wave();
  for (int e = 0, lane = lane_index(); e < fragment.num_elements; ++e) {
    const int row = fragment.row(lane, e), col = fragment.col(lane, e);
    f(fragment.x[e], memory[by_rows ? row * ldm + col : col * ldm + row]);
  }
  sync_wave();
}

template <class Fragment, class T> void fill_fragment(Fragment& f, T value) {
  for (auto& x : f.x) x = convert<typename Fragment::element_type>(value);
}

template <class Use, int K, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, K, T, Layout>& f, const T* from, unsigned ldm) {
  transfer(f, from, ldm, is_same<Layout, row_major>, [](T& mine, T theirs) { mine = theirs; });
}

template <int K, class T>
void load_matrix_sync(fragment<accumulator, 16, 16, K, T>& f, const T* from, unsigned ldm, layout_t layout) {
  transfer(f, from, ldm, layout == mem_row_major, [](T& mine, T theirs) { mine = theirs; });
}

template <int K, class T>
void store_matrix_sync(T* to, const fragment<accumulator, 16, 16, K, T>& f, unsigned ldm, layout_t layout) {
  transfer(f, to, ldm, layout == mem_row_major, [](T mine, T& theirs) { theirs = mine; });
}

template <class D, class A, class B> void mma_step(host::Registers<typename D::element_type>* const* lanes) {
  using T = typename A::element_type;
  using Total = typename D::element_type;
  host::require_whole_wave(lanes);
  host::Product<Total, 16, 16, A::cols> product;
  for (int l = 0; l < wave_size; ++l) {
    for (int e = 0; e < A::num_elements; ++e) {
      product.a[A::row(l, e)][A::col(l, e)] = convert<Total>(static_cast<const T*>(lanes[l]->a)[e]);
      product.b[B::row(l, e)][B::col(l, e)] = convert<Total>(static_cast<const T*>(lanes[l]->b)[e]);
    }
    for (int e = 0; e < D::num_elements; ++e) product.d[D::row(l, e)][D::col(l, e)] = lanes[l]->d[e];
  }
  product.multiply();
  for (int l = 0; l < wave_size; ++l)
    for (int e = 0; e < D::num_elements; ++e) lanes[l]->d[e] = product.d[D::row(l, e)][D::col(l, e)];
}

template <class D, int K, class T, class LayoutA, class LayoutB>
void mma_sync(D& d, const fragment<matrix_a, 16, 16, K, T, LayoutA>& a,
              const fragment<matrix_b, 16, 16, K, T, LayoutB>& b, const D& c) {
  d = c;
  host::Registers<Sum<T>> mine{d.x, a.x, b.x};
  host::meet<mma_step<D, Plain<decltype(a)>, Plain<decltype(b)>>>(mine);
}

}  // namespace vendor_wmma
}  // namespace pk
