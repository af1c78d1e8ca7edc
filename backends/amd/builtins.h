// AMD's instructions, one thin wrapper each. host/amd_model.h models the same functions.
// Each product is d += a b on a 16 x 16 block, with operands given as a lane's registers.
#pragma once

namespace pk::isa {

template <class T, int N> using Native = T __attribute__((ext_vector_type(N)));

template <class T> PK_DEVICE T as(const void* registers) {
  T value;
  __builtin_memcpy(&value, registers, sizeof(T));
  return value;
}

// The value is computed here, and the optimiser forgets what it knew of it. No instruction comes of this.
template <class T> PK_DEVICE void pin(T& value) { asm volatile("" : "+v"(value)); }

// Keeps a load of these words from being cut into two, one for each user.
PK_DEVICE void keep_together(uint32 (&words)[4]) {
  auto together = as<Native<uint32, 4>>(words);
  asm("" : "+v"(together));
  __builtin_memcpy(words, &together, sizeof(together));
}

// The low halves of two words, or their high ones.
PK_DEVICE uint32 pair_of_halves(uint32 first, uint32 second, bool high) {
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

// Of the waves on a SIMD that are ready, the one with the highest priority goes first.
template <int Priority> PK_DEVICE void set_priority() { __builtin_amdgcn_s_setprio(Priority); }

// The scheduler moves nothing across this. With any other mask, LLVM 18 may move a barrier past reads of LDS.
PK_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// As pin(), where registers are short: RDNA has half of CDNA's.
#define PK_PIN(value) \
  if constexpr (pk::wave_size == 32) pk::isa::pin(value)

// LLVM 19 would sink a WMMA past branches to its first use, and spill the operands that wait for it.
#define PK_PRODUCT(name, Total, Sums, Operand, ...)                        \
  PK_DEVICE void name(Total* d, const uint32* left, const uint32* right) { \
    const auto a = as<Operand>(left), b = as<Operand>(right);              \
    const auto c = as<Native<Total, Sums>>(d);                             \
    auto result = __VA_ARGS__;                                             \
    PK_PIN(result);                                                        \
    PK_UNROLL for (int e = 0; e < Sums; ++e) d[e] = result[e];             \
  }

template <int N> using Halves = Native<_Float16, N>;
template <int N> using Shorts = Native<short, N>;
template <int N> using Brains = Native<__bf16, N>;
template <int N> using Ints = Native<int, N>;

#if defined(PK_MATRIX_MFMA)
PK_PRODUCT(product_f16, float, 4, Halves<4>, __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0))
PK_PRODUCT(product_bf16, float, 4, Shorts<4>, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0))
#if PK_GENERATION == 3
template <int N> using Floats = Native<float, N>;
PK_PRODUCT(product_tf32, float, 4, Floats<2>, __builtin_amdgcn_mfma_f32_16x16x8_xf32(a, b, c, 0, 0, 0))
#endif
#if PK_GENERATION >= 3
PK_PRODUCT(product_i8, int, 4, long, __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, 0, 0, 0))
#else
PK_PRODUCT(product_i8, int, 4, int, __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, 0, 0, 0))
#endif
#if PK_GENERATION >= 4
PK_PRODUCT(deep_product_f16, float, 4, Halves<8>, __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, 0, 0, 0))
PK_PRODUCT(deep_product_bf16, float, 4, Brains<8>, __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, 0, 0, 0))
PK_PRODUCT(deep_product_i8, int, 4, Ints<4>, __builtin_amdgcn_mfma_i32_16x16x64_i8(a, b, c, 0, 0, 0))

// Each 16 lanes point at the quarters of four rows of 16-bit elements, and each lane gets one column.
PK_DEVICE void read_transposed(uint32* to, const void* from) {
  const auto column = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Shorts<4>*)from);
  __builtin_memcpy(to, &column, sizeof(column));
}
#endif
#elif defined(PK_MATRIX_WMMA) && PK_GENERATION == 3
PK_PRODUCT(product_f16, float, 8, Halves<16>, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c))
PK_PRODUCT(product_bf16, float, 8, Shorts<16>, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c))
PK_PRODUCT(product_i8, int, 8, Ints<4>, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, a, true, b, c, false))
#elif defined(PK_MATRIX_WMMA)
PK_PRODUCT(product_f16, float, 8, Halves<8>, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c))
PK_PRODUCT(product_bf16, float, 8, Shorts<8>, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c))
PK_PRODUCT(product_i8, int, 8, Ints<2>, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, c, false))
#endif
#undef PK_PRODUCT

#if defined(PK_COPY_LDS_DIRECT)
// An active lane's bytes land at memory + wave_offset + lds_load_bytes * lane, with the first active lane's first two.
// After the builtin for this, the compiler would wait for the bytes before any other read of LDS.
constexpr int lds_load_bytes = PK_GENERATION >= 4 ? 16 : 4;
PK_DEVICE void global_load_lds(void* memory, int wave_offset, const void* from, bool active) {
  if (!active) return;
  const auto* in_lds = (__attribute__((address_space(3))) void*)memory;
  const uint32 base = __builtin_amdgcn_readfirstlane(uint32(uint64(in_lds)) + wave_offset);
#if PK_GENERATION >= 4
  asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %0, off" ::"v"(from), "{m0}"(base) : "memory");
#else
  asm volatile("s_nop 0\n\tglobal_load_lds_dword %0, off" ::"v"(from), "{m0}"(base) : "memory");
#endif
}
PK_DEVICE void wait_for_loads() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }
#endif

}  // namespace pk::isa
