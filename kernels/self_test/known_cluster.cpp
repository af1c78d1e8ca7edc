// What a GPU must get right before clusters are trusted on it: each block learns the numbers of those in its own.
#include <portakern.h>

struct Args {
  pk::Tensor<int, 2> seen;  // [blocks, cluster_limit]
};

struct Shared {
  int all[pk::cluster_limit];
};

PK_CLUSTERS(known_cluster, Args, pk::cluster_limit)
PK_KERNEL(known_cluster, Args, Shared, pk::wave_size, 1) {
  const pk::Cluster<pk::cluster_limit> cluster;
  cluster.gather(shared.all, pk::block_index());
  const int thread = pk::thread_index();
  if (thread < pk::cluster_limit) *args.seen.at(pk::block_index(), thread) = shared.all[thread];
}
