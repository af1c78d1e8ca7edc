// Clusters on the CPU, where each block of one has a system thread.
#pragma once

#define PK_CLUSTER_ENTRY(name, Args, blocks) \
  extern "C" { __attribute__((visibility("default"))) int pk_cluster_blocks = blocks; }

namespace pk {

constexpr int cluster_limit = PK_CLUSTER_LIMIT;

namespace detail {

inline void join_cluster() {}

template <class T, int Blocks> void gather_in_cluster(T (&all)[Blocks], const T& mine) {
  host::require(host::lane().grid->cluster_blocks == Blocks, "a Cluster's size must be that of PK_CLUSTERS");
  sync_block();
  if (thread_index() == 0) host::lane().services->gather(host::lane(), all, &mine, sizeof(T));
  sync_block();
}

}  // namespace detail
}  // namespace pk
