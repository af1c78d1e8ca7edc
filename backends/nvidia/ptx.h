// NVIDIA's instructions, one thin wrapper each. host/nvidia_model.h models the same functions.
#pragma once

namespace pk::isa {

// From sm_90 on. The first lets the stream's next kernel be launched. The second waits until those before have ended
// and their writes show, though the compiler may move a load through a `const __restrict__` pointer above it.
PK_DEVICE void launch_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
PK_DEVICE void await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

enum class Input { f16, bf16, s8, tf32 };

PK_DEVICE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

PK_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
PK_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- sm_80 and later

template <bool Transpose> PK_DEVICE void ldmatrix(uint32 (&r)[4], const void* row) {
#define PK_LDMATRIX(modifier)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (Transpose) PK_LDMATRIX(".trans");
  else PK_LDMATRIX("");
#undef PK_LDMATRIX
}

PK_DEVICE uint32 fma_bfloat2(uint32 a, uint32 b, uint32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// d (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8)
template <Input Type, class Total> PK_DEVICE void mma(Total* d, const uint32* a, const uint32* b) {
#define PK_MMA(shape_and_types, c)                                                                       \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : c(d[0]), c(d[1]), c(d[2]), c(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == Input::f16) PK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (Type == Input::bf16) PK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (Type == Input::tf32) PK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else PK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#undef PK_MMA
}

// Writes 16 bytes: the first `bytes` of the source, then zeros.
PK_DEVICE void cp_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}
PK_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> PK_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace pk::isa

#if defined(PK_COPY_TMA)
#include "nvidia/ptx_tma.h"
#endif
#if defined(PK_MATRIX_WGMMA)
#include "nvidia/ptx_hopper.h"
#endif
