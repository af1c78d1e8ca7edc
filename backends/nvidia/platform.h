// The header's primitives under NVRTC. Only the alias lowering needs any of CUDA's headers.
#pragma once

#define PK_DEVICE __device__ __forceinline__
#define PK_UNROLL _Pragma("unroll")
#define PK_ROLLED _Pragma("unroll 1")
#define PK_HIDE(word) asm volatile("" : "+r"(word))
#define PK_MEMCPY memcpy
#define PK_GLOBAL_TABLE __device__ constexpr
#define PK_SPLITS_STORES
#define PK_HAS_PREFETCH

#define PK_ENTRY(name, body, Args, Shared, threads, resident_blocks)                                          \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) name(const __grid_constant__ Args args) { \
    pk::detail::launch_next_kernel();                                                                         \
    body(args, *pk::dynamic_shared<Shared>());                                                                \
  }
#define PK_EXPORT(name, ...) extern "C" { __device__ pk::detail::Manifest pk_manifest = __VA_ARGS__; }

// The driver gives each stream one of these for its pk::Jobs, so that a launch need not allocate and clear one.
extern "C" { __device__ unsigned pk_job_counters[256]; }

#if defined(PK_MATRIX_ALIAS)
#include <cuda_bf16.h>
#include <mma.h>
namespace pk {
namespace vendor_wmma = nvcuda::wmma;
using vendor_half = __half;
using vendor_bfloat16 = __nv_bfloat16;
constexpr int vendor_int8_k = 16;
}  // namespace pk
#endif

#include "pk/base.h"
#include "nvidia/ptx.h"

extern __shared__ __align__(1024) unsigned char pk_dynamic_shared[];

namespace pk {

PK_DEVICE int thread_index(int axis = 0) { return axis == 0 ? threadIdx.x : axis == 1 ? threadIdx.y : threadIdx.z; }
PK_DEVICE int block_index(int axis = 0) { return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z; }
PK_DEVICE int block_size(int axis = 0) { return axis == 0 ? blockDim.x : axis == 1 ? blockDim.y : blockDim.z; }
PK_DEVICE int block_count(int axis = 0) { return axis == 0 ? gridDim.x : axis == 1 ? gridDim.y : gridDim.z; }

PK_DEVICE int lane_index() {
  uint32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % wave_size;
}

template <class T> PK_DEVICE T* dynamic_shared() { return reinterpret_cast<T*>(pk_dynamic_shared); }
PK_DEVICE void sync_block() { __syncthreads(); }
PK_DEVICE void sync_wave() { __syncwarp(); }

PK_DEVICE float max(float a, float b) { return fmaxf(a, b); }
PK_DEVICE float min(float a, float b) { return fminf(a, b); }
PK_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
PK_DEVICE float sqrt(float x) { return sqrtf(x); }
PK_DEVICE float log2(float x) { return log2f(x); }

PK_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One Newton step on the hardware's estimate: a division would bring a subroutine call.
PK_DEVICE float reciprocal(float x) {
  float estimate;
  asm("rcp.approx.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  const float error = fmaf(-x, estimate, 1.0f);
  return fabsf(error) < 1.0f ? fmaf(estimate, error, estimate) : estimate;
}

PK_DEVICE float atomic_add(float* to, float value) { return atomicAdd(to, value); }
PK_DEVICE int atomic_add(int* to, int value) { return atomicAdd(to, value); }

namespace detail {

#if __CUDA_ARCH__ >= 900
#define PK_HAS_EARLY_LAUNCH
using isa::await_earlier_kernels;
using isa::launch_next_kernel;
#else
PK_DEVICE void launch_next_kernel() {}
#endif

PK_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
#if __CUDA_ARCH__ >= 800
#define PK_HAS_INTEGER_REDUCTIONS
PK_DEVICE uint32 wave_maximum(uint32 value) { return __reduce_max_sync(~0u, value); }
PK_DEVICE int wave_sum(int value) { return __reduce_add_sync(~0u, value); }
#endif

#define PK_HAS_BYTE_SELECT
#define PK_HAS_LOOK_UP
// It takes each byte's place from a nibble.
PK_DEVICE uint32 permute(uint32 low, uint32 high, uint32 nibbles) {
  uint32 selected;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(selected) : "r"(low), "r"(high), "r"(nibbles));
  return selected;
}

// In plain arithmetic, so that constant places stay constants.
PK_DEVICE uint32 select_bytes(uint32 low, uint32 high, uint32 places) {
  const uint32 pairs = places | places >> 4;
  return permute(low, high, (pairs & 0xff) | (pairs >> 8 & 0xff00));
}

PK_DEVICE uint32 look_up(const uint32 (&table)[4], uint32 nibbles, bool high) {
  const uint32 within = nibbles & 0x77777777u, halves = 0x32103210u | (nibbles >> 1 & 0x44444444u);
  const auto four = [&](int shift) {
    return permute(permute(table[0], table[1], within >> shift), permute(table[2], table[3], within >> shift),
                   halves >> shift);
  };
  return permute(four(0), four(16), high ? 0x7531 : 0x6420);  // the other half shares all but this
}

#if __CUDA_ARCH__ >= 890
#define PK_HAS_FLOAT8
PK_DEVICE uint32 float8_to_half2(uint16 bytes) {
  uint32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}
#endif

#define PK_HAS_BYTE_DOT
PK_DEVICE int dot_of_bytes(uint32 a, uint32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

PK_DEVICE uint32 shuffle(uint32 value, int from_lane) { return __shfl_sync(~0u, value, from_lane); }
PK_DEVICE uint32 shuffle_xor(uint32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
PK_DEVICE uint64 ballot(bool vote) { return __ballot_sync(~0u, vote); }
PK_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
PK_DEVICE void sync_first_threads(int threads) { isa::barrier_sync(1, threads); }
PK_DEVICE void note_access(const void*, int, bool) {}

// To global memory. NVRTC makes four stores of a vector that was loaded ahead of a condition.
PK_DEVICE void store_four_words(void* to, const uint32 (&word)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word[0]), "r"(word[1]), "r"(word[2]),
               "r"(word[3]) : "memory");
}

PK_DEVICE float half_to_float(uint16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

#if __CUDA_ARCH__ >= 800
PK_DEVICE uint32 round_to_half2(float low, float high) {
  uint32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

PK_DEVICE uint32 round_to_bfloat2(float low, float high) {
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
#else
PK_DEVICE uint32 round_to_half2(float low, float high) {
  uint32 pair;
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

}  // namespace detail
}  // namespace pk

#if __CUDA_ARCH__ < 800
#include "common/software_bfloat16.h"
#endif
