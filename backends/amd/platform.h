// The header's primitives under hipRTC. They are all builtins or inline assembly, so a bare clang can build them too.
#pragma once

// A compiler that knows CDNA 4 but not yet its instructions builds CDNA 3's, which that GPU has too.
#if PK_WAVE_SIZE == 64 && PK_GENERATION >= 4 &&                                                                     \
    !(__has_builtin(__builtin_amdgcn_mfma_f32_16x16x32_f16) && __has_builtin(__builtin_amdgcn_mfma_i32_16x16x64_i8) && \
      __has_builtin(__builtin_amdgcn_mfma_f32_16x16x32_bf16) && __has_builtin(__builtin_amdgcn_ds_read_tr16_b64_v4i16))
#undef PK_GENERATION
#define PK_GENERATION 3
#endif

#define PK_DEVICE __attribute__((device, always_inline)) inline
#define PK_UNROLL _Pragma("unroll")
#define PK_ROLLED _Pragma("nounroll")
#define PK_HIDE(word) asm volatile("" : "+v"(word))
#define PK_MEMCPY __builtin_memcpy
#define PK_GLOBAL_TABLE __attribute__((device)) constexpr

// Four SIMDs share the LDS, and the register budget is stated as the least and the most waves on each.
// With fewer than two, CDNA would keep sums in its second register file, and copy each one out and back for any
// arithmetic. The compiler cannot see dynamic LDS, and would save registers for waves that can never be there.
#define PK_WAVES_ON_SIMD(threads) pk::max(((threads) - 1) / (4 * PK_WAVE_SIZE) + 1, PK_WAVE_SIZE / 32)
#define PK_BLOCKS_IN_LDS(Shared) (PK_SHARED_LIMIT * (64 / PK_WAVE_SIZE) / int(sizeof(Shared)))
#define PK_MOST_WAVES_ON_SIMD(Shared, threads, resident_blocks) \
  pk::min(PK_WAVES_ON_SIMD((threads) * pk::max<int>(resident_blocks, PK_BLOCKS_IN_LDS(Shared))), 512 / PK_WAVE_SIZE)
#define PK_ENTRY(name, body, Args, Shared, threads, resident_blocks)                                   \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads),                           \
                            amdgpu_waves_per_eu(PK_WAVES_ON_SIMD((threads) * (resident_blocks)),       \
                                                PK_MOST_WAVES_ON_SIMD(Shared, threads, resident_blocks)))) \
  void name(const Args args) {                                                                         \
    body(args, *pk::dynamic_shared<Shared>());                                                         \
  }
#define PK_EXPORT(name, ...) \
  extern "C" { __attribute__((device, used)) pk::detail::Manifest pk_manifest = __VA_ARGS__; }

#if defined(PK_MATRIX_ALIAS)
#include <rocwmma/rocwmma.hpp>
namespace pk {
namespace vendor_wmma = rocwmma;
using vendor_half = rocwmma::float16_t;
using vendor_bfloat16 = rocwmma::bfloat16_t;
constexpr int vendor_int8_k = 32;  // the least that CDNA 3 has
}  // namespace pk
#endif

#include "pk/base.h"
#include "amd/builtins.h"

#if PK_WAVE_SIZE == 64 && PK_GENERATION >= 4
namespace pk::detail {
PK_DEVICE uint32 round_to_bfloat2(float low, float high) {
  return bit_cast<uint32>(__builtin_convertvector(isa::Native<float, 2>{low, high}, isa::Native<__bf16, 2>));
}
}  // namespace pk::detail
#else
#include "common/software_bfloat16.h"
#endif

extern __attribute__((shared, aligned(1024))) unsigned char pk_dynamic_shared[];

namespace pk {

#define PK_BY_AXIS(builtin) (axis == 0 ? builtin##_x() : axis == 1 ? builtin##_y() : builtin##_z())
PK_DEVICE int thread_index(int axis = 0) { return PK_BY_AXIS(__builtin_amdgcn_workitem_id); }
PK_DEVICE int block_index(int axis = 0) { return PK_BY_AXIS(__builtin_amdgcn_workgroup_id); }
PK_DEVICE int block_size(int axis = 0) { return PK_BY_AXIS(__builtin_amdgcn_workgroup_size); }
PK_DEVICE int block_count(int axis = 0) { return PK_BY_AXIS(__builtin_amdgcn_grid_size) / uint32(block_size(axis)); }
#undef PK_BY_AXIS

PK_DEVICE int lane_index() {
  const uint32 below = __builtin_amdgcn_mbcnt_lo(~0u, 0);
  return wave_size == 32 ? below : __builtin_amdgcn_mbcnt_hi(~0u, below);
}

template <class T> PK_DEVICE T* dynamic_shared() { return reinterpret_cast<T*>(pk_dynamic_shared); }

PK_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

PK_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

PK_DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }
PK_DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
PK_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PK_DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }
PK_DEVICE float log2(float x) { return __builtin_log2f(x); }
PK_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
PK_DEVICE float reciprocal(float x) { return 1.0f / x; }

template <class T> PK_DEVICE T atomic_add(T* to, T value) {
#if __has_builtin(__scoped_atomic_fetch_add)  // from clang 18 on
  return __scoped_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
#else
  return __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, /*the whole device*/ 4);
#endif
}

namespace detail {

PK_DEVICE uint32 shuffle(uint32 value, int from_lane) { return __builtin_amdgcn_ds_bpermute(4 * from_lane, value); }
PK_DEVICE uint32 shuffle_xor(uint32 value, int mask) {
#if PK_WAVE_SIZE == 32 && PK_GENERATION >= 2
  if (__builtin_constant_p(mask) && mask == 16) {  // with no trip through LDS
    value = __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
    PK_HIDE(value);  // or LLVM before 21 moves it into a branch that only some lanes take (llvm-project #142962)
    return value;
  }
#endif
  return shuffle(value, lane_index() ^ mask);
}
#if PK_WAVE_SIZE == 32
PK_DEVICE uint64 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#else
PK_DEVICE uint64 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#endif
PK_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// A barrier that orders LDS alone. On RDNA, sync_block() would also wait for the next tiles' loads.
#define PK_HAS_SHARED_BARRIER
PK_DEVICE void sync_shared() {
#if PK_WAVE_SIZE == 32 && PK_GENERATION >= 4
  asm volatile("s_wait_dscnt 0x0" ::: "memory");
#elif PK_WAVE_SIZE == 32 && PK_GENERATION >= 2
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#else
  return sync_block();
#endif
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

PK_DEVICE void sync_first_threads(int) { sync_shared(); }  // no block has other threads here
PK_DEVICE void note_access(const void*, int, bool) {}

#if __has_builtin(__builtin_amdgcn_sudot4)
#define PK_HAS_BYTE_DOT
PK_DEVICE int dot_of_bytes(uint32 a, uint32 b, int sum) {
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
}
#elif __has_builtin(__builtin_amdgcn_sdot4)
#define PK_HAS_BYTE_DOT
PK_DEVICE int dot_of_bytes(uint32 a, uint32 b, int sum) { return __builtin_amdgcn_sdot4(a, b, sum, false); }
#endif

#define PK_HAS_BYTE_SELECT
PK_DEVICE uint32 select_bytes(uint32 low, uint32 high, uint32 places) {
  return __builtin_amdgcn_perm(high, low, places);
}

// A load that some lanes skip would be a branch, so they load these instead.
#define PK_LOADS_ZEROS
__attribute__((device, aligned(16), used)) uint32 zero_words[4];
struct Zeros {
  const void* address = zero_words;

  // Or the address would be worked out again for each tile. Only RDNA can select from a scalar register.
  PK_DEVICE Zeros() {
    if constexpr (PK_WAVE_SIZE == 32) asm("" : "+s"(address));
    else asm("" : "+v"(address));
  }
};

PK_DEVICE void load_four_words(uint32 (&words)[4], const void* from) {
  const auto loaded = *(const __attribute__((address_space(1))) isa::Native<uint32, 4>*)from;
  __builtin_memcpy(words, &loaded, sizeof(words));
}

PK_DEVICE float half_to_float(uint16 bits) { return bit_cast<_Float16>(bits); }
PK_DEVICE uint32 round_to_half2(float low, float high) {
  return bit_cast<uint32>(isa::Native<_Float16, 2>{_Float16(low), _Float16(high)});
}

}  // namespace detail
}  // namespace pk

#if !defined(__HIPCC_RTC__)
#include "common/builtin_atomics.h"
#define __global__ __attribute__((global))
// Those that are more than a few instructions need ROCm's device libraries, and so hipRTC.
#define PK_MATH(name, length, count)                                                                       \
  PK_DEVICE float name##f(PK_LIST_##count(float)) { return __builtin_##name##f(PK_LIST_##count()); }       \
  namespace pk::detail {                                                                                   \
  PK_DEVICE double double_##name(PK_LIST_##count(double)) { return __builtin_##name(PK_LIST_##count()); }  \
  }
#include "common/clang_cuda_words.h"
#endif
