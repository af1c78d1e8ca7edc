// Consecutive blocks that run at the same time and can tell each other a value.
#pragma once

// Put before the PK_KERNEL `name`, whose grid is then one-dimensional and a multiple of `blocks`.
#define PK_CLUSTERS(name, Args, blocks)                                                              \
  static_assert(blocks <= pk::cluster_limit, #name " needs larger clusters than this target has"); \
  PK_CLUSTER_ENTRY(name, Args, blocks)

namespace pk {

// Every thread makes one as the kernel begins, and calls gather() on it once.
template <int Blocks> struct Cluster {
  PK_DEVICE Cluster() {
    if constexpr (Blocks > 1) detail::join_cluster();
  }

  // Fills `all`, in shared memory, with each block's value, which its threads agree on. Includes a block barrier.
  template <class T> PK_DEVICE void gather(T (&all)[Blocks], const T& mine) const {
    static_assert(sizeof(T) % 4 == 0 && alignof(T) >= 4, "a cluster gathers whole 4-byte words");
    if constexpr (Blocks > 1) {
      detail::gather_in_cluster(all, mine);
    } else {
      if (thread_index() == 0) all[0] = mine;
      sync_block();
    }
  }
};

}  // namespace pk
