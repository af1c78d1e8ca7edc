// pk::wmma where the vendor's library has no bfloat16 operands: that library, and those in plain arithmetic.
#pragma once

template <class Use, class Layout>
struct pk::vendor_wmma::fragment<Use, 16, 16, 16, pk::bfloat16, Layout> : pk::detail::SpreadOperand<pk::bfloat16> {};

namespace pk {
namespace wmma {

using namespace vendor_wmma;
using vendor_wmma::fill_fragment;
using vendor_wmma::load_matrix_sync;
using vendor_wmma::mma_sync;

template <class Use, class Layout, class T>
PK_DEVICE void fill_fragment(fragment<Use, 16, 16, 16, bfloat16, Layout>& f, T value) {
  PK_UNROLL for (int e = 0; e < f.num_elements; ++e) f.x[e] = convert<bfloat16>(value);
}

template <class Use, class Layout>
PK_DEVICE void load_matrix_sync(fragment<Use, 16, 16, 16, bfloat16, Layout>& f, const bfloat16* from, unsigned ldm) {
  constexpr bool k_major = is_same<Use, matrix_a> == is_same<Layout, row_major>;
  sync_wave();
  static_cast<detail::SpreadOperand<bfloat16>&>(f) =
      f.gather([&](int line, int k) { return k_major ? from[line * uint64(ldm) + k] : from[k * uint64(ldm) + line]; });
  sync_wave();
}

template <class LayoutA, class LayoutB>
PK_DEVICE void mma_sync(fragment<accumulator, 16, 16, 16, float>& d,
                        const fragment<matrix_a, 16, 16, 16, bfloat16, LayoutA>& a,
                        const fragment<matrix_b, 16, 16, 16, bfloat16, LayoutB>& b,
                        const fragment<accumulator, 16, 16, 16, float>& c) {
  d = c;
  detail::add_spread_product<Plain<decltype(d)>::num_elements, bfloat16>(d.x, a, b, detail::LearntCoordinates());
}

}  // namespace wmma
}  // namespace pk
