// The header's primitives on the CPU, where each lane is a fiber of host/runtime.cpp.
#pragma once

#define PK_DEVICE inline
#define PK_UNROLL
#define PK_ROLLED
#define PK_HIDE(word)
#define PK_MEMCPY __builtin_memcpy
#define PK_GLOBAL_TABLE constexpr
#define PK_CHECKS_SHUFFLES
#define PK_HAS_EARLY_LAUNCH

#define PK_ENTRY(name, body, Args, Shared, threads, resident_blocks) \
  extern "C" void name(const Args args) { body(args, *pk::dynamic_shared<Shared>()); }
#define PK_EXPORT(name, ...)                                                             \
  extern "C" {                                                                           \
  __attribute__((visibility("default"))) pk::detail::Manifest pk_manifest = __VA_ARGS__; \
  __attribute__((visibility("default"))) pk::host::Entry pk_host_entry = {               \
      [](void* const* pk_parameters) { pk::host::call(name, pk_parameters); },           \
      [] { return &pk::host::current_lane; }, &pk::host::counts_banks};                  \
  }

#include "pk/base.h"
#include "common/builtin_atomics.h"
#include "common/software_bfloat16.h"
#include "common/software_half.h"
#include "host/runtime.h"

namespace pk::host {

static thread_local Lane* current_lane;
static bool counts_banks;

inline Lane& lane() { return *current_lane; }

inline void require(bool condition, const char* otherwise) {
  if (!condition) lane().services->fail(lane(), otherwise);
}

// Runs Step once for the wave, on every lane's argument.
template <auto Step, class Argument> void meet(Argument& mine) {
  lane().services->meet(lane(), &mine, [](void* const* all) { Step(reinterpret_cast<Argument* const*>(all)); });
}

template <class Argument> void require_whole_wave(Argument* const* lanes) {
  for (int l = 0; l < wave_size; ++l) require(lanes[l], "a matrix instruction needs every lane of the wave");
}

// A copy that lands when its group is waited for.
inline Key copy_key(Key group) { return Key(1) << 63 | group << 16 | lane().number; }
inline void start_copy(void* to, const void* from, int bytes) {
  lane().services->defer(lane(), copy_key(lane().copy_groups_closed), to, from, bytes);
}
inline void close_copy_group() { ++lane().copy_groups_closed; }
inline void land_copy_groups(int pending) {
  Lane& me = lane();
  while (me.copy_groups_landed + pending < me.copy_groups_closed)
    me.services->land(me, copy_key(me.copy_groups_landed++));
}

template <class... Parameter, int... I> void call(void (*kernel)(Parameter...), void* const* values, Indices<I...>) {
  kernel(*static_cast<Parameter*>(values[I])...);
}
template <class... Parameter> void call(void (*kernel)(Parameter...), void* const* values) {
  call(kernel, values, CountTo<sizeof...(Parameter)>{});
}

}  // namespace pk::host

namespace pk {

inline int thread_index(int axis = 0) { return host::lane().thread[axis]; }
inline int block_index(int axis = 0) { return host::lane().block[axis]; }
inline int block_size(int axis = 0) { return host::lane().grid->threads[axis]; }
inline int block_count(int axis = 0) { return host::lane().grid->blocks[axis]; }
inline int lane_index() { return host::lane().number % wave_size; }

template <class T> T* dynamic_shared() { return reinterpret_cast<T*>(host::lane().shared); }
inline void sync_block() { host::lane().services->barrier(host::lane(), 0, 0, true); }
inline void sync_wave() { host::lane().services->meet(host::lane(), nullptr, nullptr); }

inline float max(float a, float b) { return a > b || b != b ? a : b; }  // a NaN loses, as on the GPUs
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float log2(float x) { return __builtin_log2f(x); }
inline float exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }
inline float reciprocal(float x) { return 1.0f / x; }

template <class T> T atomic_add(T* to, T value) {
  return detail::atomic_update(to, [&](T old) { return old + value; });
}

namespace detail {

using host::CallSite;
inline CallSite here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }

// Before a shuffle whose lanes all count, perhaps in groups of that many.
inline void expect_whole_wave(CallSite site) { host::lane().shuffle = site; }
inline void expect_whole_wave(CallSite site, int group) {
  expect_whole_wave(site);
  const int threads = block_size(0) * block_size(1) * block_size(2);
  host::require(host::lane().number < threads / group * group, "the block ends within a group of lanes to reduce");
}

struct Shuffle {
  uint32 value, from_lane, result;

  static void step(Shuffle* const* lanes) {
    for (int l = 0; l < wave_size; ++l) {
      if (!lanes[l]) continue;
      const Shuffle* source = lanes[lanes[l]->from_lane % wave_size];
      lanes[l]->result = source ? source->value : ~0u;
    }
  }
};

inline uint32 shuffle(uint32 value, int from_lane) {
  Shuffle mine{value, uint32(from_lane), 0};
  host::meet<Shuffle::step>(mine);
  return mine.result;
}
struct Ballot {
  bool vote;
  uint64 result;

  static void step(Ballot* const* lanes) {
    uint64 votes = 0;
    for (int l = 0; l < wave_size; ++l) votes |= uint64(lanes[l] && lanes[l]->vote) << l;
    for (int l = 0; l < wave_size; ++l)
      if (lanes[l]) lanes[l]->result = votes;
  }
};

inline uint64 ballot(bool vote) {
  Ballot mine{vote, 0};
  host::meet<Ballot::step>(mine);
  return mine.result;
}

inline uint32 shuffle_xor(uint32 value, int mask) { return shuffle(value, lane_index() ^ mask); }
inline int uniform(int value) {
  host::require(int(shuffle(value, 0)) == value, "a value that is said to be uniform differs between lanes");
  return value;
}
inline void await_earlier_kernels() {
  if (host::lane().grid->rehearses) host::lane().services->await(host::lane());
}
inline void sync_first_threads(int threads) { host::lane().services->barrier(host::lane(), 1, threads, true); }

inline void expect_aligned(const void* address, int bytes) {
  if (reinterpret_cast<uint64>(address) % bytes) host::require(false, "misaligned vector access");
}

inline void note_access(const void* address, int bytes, bool writes) {
  expect_aligned(address, bytes);
  if (host::counts_banks) host::lane().services->access(host::lane(), address, bytes, writes);
}

}  // namespace detail
}  // namespace pk

#if defined(PK_MATRIX_WGMMA)
#include "host/hopper_model.h"
#elif defined(PK_COPY_TMA)
#include "host/tma_model.h"
#elif defined(PK_MATRIX_MMA) || defined(PK_COPY_CP_ASYNC)
#include "host/nvidia_model.h"
#elif defined(PK_MATRIX_MFMA) || defined(PK_MATRIX_WMMA) || defined(PK_COPY_LDS_DIRECT)
#include "host/amd_model.h"
#endif

#define __global__
#define __device__
#define __host__
#define __shared__ thread_local  // a block's lanes all run on one system thread
#define PK_MATH(name, length, count)                                                  \
  extern "C" float name##f(PK_LIST_##count(float)) noexcept;                          \
  namespace pk::detail {                                                              \
  inline double double_##name(PK_LIST_##count(double)) { return __builtin_##name(PK_LIST_##count()); } \
  }
#include "common/cuda_words.h"

extern "C" int printf(const char* format, ...);
