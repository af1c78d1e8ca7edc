"""pk::Cluster, on the host's model and on a GPU that has clusters."""

import pytest
import torch

import portakern as pk
from portakern.runtime import dispatch

SOURCE = """
struct Args { pk::Tensor<int, 2> seen; int deserter; };
struct Shared { int all[BLOCKS]; };
PK_CLUSTERS(gather, Args, BLOCKS)
PK_KERNEL(gather, Args, Shared, 64, 1) {
  const pk::Cluster<BLOCKS> cluster;
  if (pk::block_index() == args.deserter) return;
  cluster.gather(shared.all, pk::block_index());
  if (pk::thread_index() >= 64 - BLOCKS)
    *args.seen.at(pk::block_index(), pk::thread_index() % BLOCKS) = shared.all[pk::thread_index() % BLOCKS];
}
"""
FOURS = pk.Kernel(SOURCE, "gather", {"BLOCKS": 4})


def test_each_block_hears_from_its_cluster(device):
    with pk.config(emulate="sm_90a"):
        if dispatch.site_of(device).target.cluster_limit < 4:
            pytest.skip("this GPU has no clusters")
        seen = torch.zeros(40, 4, dtype=torch.int32, device=device)
        FOURS(seen, -1, grid=40)
    assert seen.tolist() == [[block // 4 * 4 + n for n in range(4)] for block in range(40)]


def test_a_cluster_of_one_works_anywhere():
    seen = torch.zeros(3, 1, dtype=torch.int32)
    pk.Kernel(SOURCE, "gather", {"BLOCKS": 1})(seen, -1, grid=3)
    assert seen.tolist() == [[0], [1], [2]]


def test_misuse_is_an_error_on_the_host():
    seen = torch.zeros(8, 4, dtype=torch.int32)
    with pytest.raises(pk.CompileError, match="needs larger clusters"):
        FOURS(seen, -1, grid=8)
    with pk.config(emulate="sm_90a"):
        with pytest.raises(ValueError, match="multiple of gather's 4 blocks"):
            FOURS(seen, -1, grid=6)
        with pytest.raises(pk.DeviceError, match="ended before it gathered"):
            FOURS(seen, 5, grid=8)
