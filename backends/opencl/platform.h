// The header's primitives for OpenCL devices, as calls to OpenCL's built-in functions.
//
// clang reads the source as HIP, not as C++ for OpenCL. Both become SPIR-V with generic pointers, but HIP keeps
// address spaces out of deduced types, and does not reserve `half`, `local` or `kernel`.
#pragma once

#define PK_DEVICE __attribute__((device, always_inline)) inline
#define PK_UNROLL  // left to the device's own compiler
#define PK_ROLLED
#define PK_HIDE(word)
#define PK_MEMCPY __builtin_memcpy
#define PK_GLOBAL_TABLE __attribute__((device)) constexpr

#define PK_IN_GLOBAL __attribute__((address_space(1)))
#define PK_IN_LOCAL __attribute__((address_space(3)))

#include "pk/base.h"
#include "common/software_bfloat16.h"
#pragma clang force_cuda_host_device begin
#include "common/software_half.h"
#pragma clang force_cuda_host_device end

// Each has the mangled name of an OpenCL C function or a SPIR-V instruction, which is how the SPIR-V writer knows it.
namespace pk::opencl {
#define PK_BUILTIN(result, declaration, symbol) __attribute__((device)) result declaration asm(symbol)
PK_BUILTIN(uint64, local_id(uint32 axis), "_Z12get_local_idj");
PK_BUILTIN(uint64, local_size(uint32 axis), "_Z14get_local_sizej");
PK_BUILTIN(uint64, group_id(uint32 axis), "_Z12get_group_idj");
PK_BUILTIN(uint64, group_count(uint32 axis), "_Z14get_num_groupsj");
PK_BUILTIN(void, barrier(uint32 fences), "_Z7barrierj");
PK_BUILTIN(void, control_barrier(int scope, int memory_scope, int semantics), "_Z22__spirv_ControlBarrieriii");
PK_BUILTIN(uint32, sub_group_shuffle(uint32 value, uint32 lane), "_Z17sub_group_shufflejj");
PK_BUILTIN(float, fmax(float, float), "_Z4fmaxff");
PK_BUILTIN(float, fmin(float, float), "_Z4fminff");
PK_BUILTIN(float, fma(float, float, float), "_Z3fmafff");
PK_BUILTIN(float, sqrt(float), "_Z4sqrtf");
PK_BUILTIN(float, log2(float), "_Z4log2f");
PK_BUILTIN(float, exp2(float), "_Z4exp2f");
PK_BUILTIN(uint32, compare_exchange(volatile uint32*, uint32 expected, uint32 desired), "_Z14atomic_cmpxchgPU3AS4Vjjj");
PK_BUILTIN(uint64, compare_exchange(volatile uint64*, uint64 expected, uint64 desired), "_Z12atom_cmpxchgPU3AS4Vmmm");
#undef PK_BUILTIN

constexpr uint32 all_memory = 3;  // CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE

// The block's dynamic shared memory, which OpenCL hands only to the entry point.
static __attribute__((shared)) PK_IN_LOCAL uint8* shared_memory;

PK_DEVICE int thread_number() { return local_id(0) + local_size(0) * (local_id(1) + local_size(1) * local_id(2)); }
}  // namespace pk::opencl

#if defined(PK_SOFTWARE_WAVES)
#include "opencl/software_waves.h"
#else
#include "opencl/sub_group_waves.h"
#endif

namespace pk {

PK_DEVICE int thread_index(int axis = 0) { return opencl::local_id(axis); }
PK_DEVICE int block_index(int axis = 0) { return opencl::group_id(axis); }
PK_DEVICE int block_size(int axis = 0) { return opencl::local_size(axis); }
PK_DEVICE int block_count(int axis = 0) { return opencl::group_count(axis); }

template <class T> PK_DEVICE T* dynamic_shared() { return (T*)opencl::shared_memory; }

PK_DEVICE float max(float a, float b) { return opencl::fmax(a, b); }
PK_DEVICE float min(float a, float b) { return opencl::fmin(a, b); }
PK_DEVICE float fma(float a, float b, float c) { return opencl::fma(a, b, c); }
PK_DEVICE float sqrt(float x) { return opencl::sqrt(x); }
PK_DEVICE float log2(float x) { return opencl::log2(x); }
PK_DEVICE float exp2(float x) { return opencl::exp2(x); }
PK_DEVICE float reciprocal(float x) { return 1.0f / x; }

namespace detail {

// OpenCL's own float atomics are optional.
template <class T, class F> PK_DEVICE T atomic_update(T* at, F f) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "atomics take numbers of 4 or 8 bytes");
  using Bits = Select<sizeof(T) == 4, uint32, uint64>;
  Bits* const word = reinterpret_cast<Bits*>(at);
  for (Bits expected = 0;;) {
    const Bits seen = opencl::compare_exchange(word, expected, bit_cast<Bits>(T(f(bit_cast<T>(expected)))));
    if (seen == expected) return bit_cast<T>(seen);
    expected = seen;
  }
}

PK_DEVICE uint32 shuffle_xor(uint32 value, int mask) { return shuffle(value, lane_index() ^ mask); }
PK_DEVICE uint64 ballot(bool vote) {
  const int first = opencl::thread_number() - lane_index(), threads = block_size(0) * block_size(1) * block_size(2);
  uint64 votes = 0;
  for (int lane = 0; lane < wave_size; ++lane) votes |= uint64(shuffle(vote, lane) && first + lane < threads) << lane;
  return votes;
}
PK_DEVICE int uniform(int value) { return value; }
PK_DEVICE void sync_first_threads(int) { sync_block(); }  // no block has other threads here
PK_DEVICE void note_access(const void*, int, bool) {}

}  // namespace detail

template <class T> PK_DEVICE T atomic_add(T* to, T value) {
  return detail::atomic_update(to, [&](T old) { return old + value; });
}

}  // namespace pk

#include "opencl/entry.h"

#define __global__ __attribute__((device, always_inline))  // pk_entry calls it
#define PK_CODES_1(code) code
#define PK_CODES_2(code) code code
#define PK_CODES_3(code) code code code
#define PK_MATH(name, length, count)                                                                             \
  __attribute__((device)) float name##f(PK_LIST_##count(float)) asm("_Z" #length #name PK_CODES_##count("f"));   \
  namespace pk::detail {                                                                                         \
  __attribute__((device)) double double_##name(PK_LIST_##count(double))                                          \
      asm("_Z" #length #name PK_CODES_##count("d"));                                                             \
  }
#include "common/clang_cuda_words.h"

// OpenCL wants the format in constant memory, so it must be a literal.
#define PK_IN_CONSTANT __attribute__((address_space(2)))
__attribute__((device)) int pk_printf(PK_IN_CONSTANT const char* format, ...) asm("_Z6printfPU3AS2Kcz");
#define printf(format, ...)                                                       \
  ({                                                                              \
    static PK_IN_CONSTANT const char pk_format[] = format;                        \
    pk_printf(pk_format, ##__VA_ARGS__);                                          \
  })
