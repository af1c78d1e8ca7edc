// The words that CUDA and HIP share, so that a kernel ported from either runs without their headers.
// The platform defines __global__, __device__, __host__ and __shared__, and what cuda_functions.h asks for.
#pragma once

namespace pk::detail {

struct Axes {
  unsigned x, y, z;
};

template <int (*Get)(int)> PK_DEVICE Axes axes() { return {unsigned(Get(0)), unsigned(Get(1)), unsigned(Get(2))}; }

}  // namespace pk::detail

#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx (pk::detail::axes<pk::thread_index>())
#define blockIdx (pk::detail::axes<pk::block_index>())
#define blockDim (pk::detail::axes<pk::block_size>())
#define gridDim (pk::detail::axes<pk::block_count>())

PK_DEVICE void __syncthreads() { pk::sync_block(); }

#include "common/cuda_functions.h"
