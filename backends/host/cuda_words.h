// The words that CUDA and HIP share, so that a kernel ported from either also runs on the host.
#pragma once

namespace pk::host {

struct Axes {
  unsigned x, y, z;
};

inline Axes axes(const int* values) { return {unsigned(values[0]), unsigned(values[1]), unsigned(values[2])}; }

}  // namespace pk::host

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local  // a block's lanes all run on one system thread
#define threadIdx (pk::host::axes(pk::host::lane().thread))
#define blockIdx (pk::host::axes(pk::host::lane().block))
#define blockDim (pk::host::axes(pk::host::lane().grid->threads))
#define gridDim (pk::host::axes(pk::host::lane().grid->blocks))

inline void __syncthreads() { pk::sync_block(); }
