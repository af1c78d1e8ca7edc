// The one header a kernel includes, and the one place under kernels/ that names a vendor.
// The dispatcher defines one PK_PLATFORM_*, one PK_MATRIX_* and one PK_COPY_*; docs/header.md is the manual.
#pragma once

// Who compiles and runs the code. The host stands in for a GPU by modelling its instructions.
#if defined(PK_PLATFORM_CUDA)
#include "nvidia/platform.h"
#elif defined(PK_PLATFORM_HIP)
#include "amd/platform.h"
#elif defined(PK_PLATFORM_OPENCL)
#include "opencl/platform.h"
#elif defined(PK_PLATFORM_HOST)
#include "host/platform.h"
#else
#error "portakern.h is compiled through portakern.Kernel, which says what the target is"
#endif

#if defined(PK_MATRIX_ALIAS) && !defined(PK_PLATFORM_HOST)
#define PK_BORROWS_16_BIT_TYPES
#endif

#include "pk/numbers.h"
#include "pk/operand.h"
#include "pk/wave.h"
#include "pk/tensor.h"
#include "pk/entry.h"

// How bytes reach shared memory.
#if defined(PK_COPY_TMA) || defined(PK_COPY_CP_ASYNC)
#include "nvidia/copy.h"
#elif defined(PK_COPY_LDS_DIRECT)
#include "amd/copy.h"
#else
#include "common/plain_copy.h"
#endif

#include "pk/memcpy_async.h"

// Whether blocks can talk to each other: defines pk::cluster_limit.
#if PK_CLUSTER_LIMIT > 1 && defined(PK_PLATFORM_HOST)
#include "host/cluster.h"
#elif PK_CLUSTER_LIMIT > 1
#include "nvidia/cluster.h"
#else
#include "common/no_cluster.h"
#endif

#include "pk/cluster.h"

// A kernel that needs none of the rest compiles sooner without it.
#if !defined(PK_WITHOUT_MATRICES)

// What multiplies 16 x 16 blocks: defines pk::Atom and pk::wmma.
#if defined(PK_MATRIX_ALIAS)
#include "common/alias_atom.h"
#elif defined(PK_MATRIX_MMA) || defined(PK_MATRIX_WGMMA)
#include "nvidia/atom.h"
#elif defined(PK_MATRIX_MFMA) || defined(PK_MATRIX_WMMA)
#include "amd/atom.h"
#else
#include "common/plain_atom.h"
#endif

#include "pk/shared_tile.h"
#include "pk/register_tile.h"

// What multiplies whole tiles: defines pk::Multiplier.
#include "common/wave_multiplier.h"
#if defined(PK_MATRIX_WGMMA)
#include "nvidia/warpgroup_multiplier.h"
#else
namespace pk {
template <int WaveRows, int WaveCols>
using Multiplier = WaveMultiplier;
}
#endif

#include "pk/team_writer.h"
#include "pk/team.h"
#include "pk/source.h"
#include "pk/ring.h"
#include "pk/software_pipeline.h"
#include "pk/chiplets.h"

// Who fills the rings, and when: defines pk::Pipeline.
#if defined(PK_COPY_TMA)
#include "nvidia/producer_pipeline.h"
#else
#include "common/interleaved_pipeline.h"
#endif

#endif
