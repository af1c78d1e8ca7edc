// Clusters, through distributed shared memory.
#pragma once

#define PK_CLUSTER_ENTRY(name, Args, blocks) \
  extern "C" __global__ void __cluster_dims__(blocks, 1, 1) name(const __grid_constant__ Args args);

namespace pk {

constexpr int cluster_limit = PK_CLUSTER_LIMIT;

namespace detail {

PK_DEVICE void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }

// Each block writes to the others, so none has to outlive its own work for their sake.
template <class T, int Blocks> PK_DEVICE void gather_in_cluster(T (&all)[Blocks], const T& mine) {
  asm volatile("barrier.cluster.wait;" ::: "memory");  // a block's shared memory exists only once it has joined
  if (thread_index() < Blocks) {
    uint32 theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(theirs) : "r"(isa::shared_address(all + uint32(block_index()) % Blocks)), "r"(thread_index()));
    struct Words { uint32 at[sizeof(T) / 4]; };
    const Words words = bit_cast<Words>(mine);
    PK_UNROLL for (int w = 0; w < sizeof(T) / 4; ++w)
      asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(theirs + 4 * w), "r"(words.at[w]) : "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace detail
}  // namespace pk
