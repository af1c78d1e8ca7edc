// The instructions of nvidia/ptx.h, as the PTX manual describes them.
#pragma once
#include "host/matrix_model.h"

namespace pk::isa {

inline uint32 shared_address(const void* pointer) {
  return uint32(static_cast<const uint8*>(pointer) - host::lane().shared);
}

inline void barrier_sync(int id, int threads) { host::lane().services->barrier(host::lane(), id, threads, true); }
inline void barrier_arrive(int id, int threads) { host::lane().services->barrier(host::lane(), id, threads, false); }

template <bool Transpose> struct LoadMatrix {
  uint32* registers;
  const uint16* row;

  static void step(LoadMatrix* const* lanes) {
    host::require_whole_wave(lanes);
    for (int l = 0; l < 32; ++l)
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int i, int j) {
          return uint32(Transpose ? lanes[8 * m + j]->row[i] : lanes[8 * m + i]->row[j]);
        };
        lanes[l]->registers[m] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
      }
  }
};

template <bool Transpose> void ldmatrix(uint32 (&r)[4], const void* row) {
  detail::expect_aligned(row, 16);
  LoadMatrix<Transpose> mine{r, static_cast<const uint16*>(row)};
  host::meet<LoadMatrix<Transpose>::step>(mine);
}

inline uint32 fma_bfloat2(uint32 a, uint32 b, uint32 c) {
  const auto half_of = [&](int shift) {
    const auto widened = [&](uint32 word) { return bit_cast<float>(word >> shift << 16); };
    return __builtin_fmaf(widened(a), widened(b), widened(c));
  };
  return detail::round_to_bfloat2(half_of(0), half_of(16));
}

// mma.sync and wgmma lay out a wave's left factor and its sums in the same way.
template <Input Type, class T, int K> void read_left_factor(T (&a)[16][K], int lane, const void* registers) {
  constexpr int run = K / 8;
  for (int e = 0; e < 4 * run; ++e)
    a[lane / 4 + e / run % 2 * 8][e / (2 * run) * (K / 2) + lane % 4 * run + e % run] =
        host::element<Type>(registers, e);
}

template <class T, int N> T& sum_of(T (&d)[16][N], int lane, int e) {
  return d[lane / 4 + e / 2 % 2 * 8][e / 4 * 8 + lane % 4 * 2 + e % 2];
}

template <Input Type, class T> void mma_step(host::Registers<T>* const* lanes) {
  constexpr int depth = 32 / host::bytes_of<Type>, run = depth / 8;
  host::require_whole_wave(lanes);
  host::Product<T, 16, 8, depth> product;
  for (int l = 0; l < 32; ++l) {
    read_left_factor<Type>(product.a, l, lanes[l]->a);
    for (int e = 0; e < 2 * run; ++e)
      product.b[e / run * (depth / 2) + l % 4 * run + e % run][l / 4] = host::element<Type>(lanes[l]->b, e);
    for (int e = 0; e < 4; ++e) sum_of(product.d, l, e) = lanes[l]->d[e];
  }
  product.multiply();
  for (int l = 0; l < 32; ++l)
    for (int e = 0; e < 4; ++e) lanes[l]->d[e] = sum_of(product.d, l, e);
}

template <Input Type, class Total> void mma(Total* d, const uint32* a, const uint32* b) {
  host::Registers<Total> mine{d, a, b};
  host::meet<mma_step<Type, Total>>(mine);
}

inline void cp_async(void* to, const void* from, int bytes) {
  uint8 data[16] = {};
  detail::expect_aligned(to, 16);
  if (bytes) detail::expect_aligned(from, 16), PK_MEMCPY(data, from, bytes);
  host::start_copy(to, data, 16);
}
inline void cp_async_commit() { host::close_copy_group(); }
template <int Pending> void cp_async_wait() { host::land_copy_groups(Pending); }

}  // namespace pk::isa
