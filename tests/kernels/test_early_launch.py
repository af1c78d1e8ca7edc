"""A kernel that starts while the one before it runs, and the host's check that it waits in time."""

import pytest
import torch

import portakern as pk

SOURCE = """
struct Args { pk::Tensor<float, 1> x; static constexpr bool pk_starts_early = true; };
PK_KERNEL(early, Args, pk::NoShared, 32, 1) { float* x = args.x.at(pk::block_index() * 32 + pk::thread_index()); %s }
"""


def run(body, device="cpu"):
    x = torch.ones(96, device=device)
    pk.Kernel(SOURCE % body, "early")(x, grid=3)
    return x


def test_addresses_and_prefetches_may_come_before_the_wait(device):
    assert run("pk::prefetch(x); pk::await_earlier_kernels(); *x *= 2;", device).tolist() == [2] * 96


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("const float seen = *x; pk::await_earlier_kernels(); *x = 2 * seen;", "thread 0: .*touches a tensor before"),
        ("if (pk::block_index() == 2) *x = 0; pk::await_earlier_kernels();", r"block \(2, 0, 0\).*touches a tensor"),
        ("if (pk::thread_index() == 0) pk::await_earlier_kernels(); *x = 0;", "thread 1: .*touches a tensor before"),
        ("", "never calls pk::await_earlier_kernels"),
    ],
)
def test_the_host_raises_on_a_late_wait(body, message):
    with pytest.raises(pk.DeviceError, match=message):
        run(body)


def test_the_host_runs_a_prefetch_of_tiles():
    source = """
    struct Args { pk::Source<pk::SharedTile<pk::half, 64, 64>, 2> x; float* y; };
    PK_KERNEL(hint, Args, pk::NoShared, 32, 1) { args.x.prefetch(0, 3); }"""
    with pk.config(emulate="sm_90a"), pytest.raises(pk.DeviceError, match="misaligned"):
        pk.Kernel(source, "hint")(torch.ones(64, 64).half(), torch.ones(1), grid=1)
