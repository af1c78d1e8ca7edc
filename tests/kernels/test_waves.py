"""What a lane may do by itself, and what the host says when lanes skip what they must do together."""

import pytest
import torch

import portakern as pk

PARTS = """
extern "C" __global__ void parts(int* out) {
  __shared__ int part[4];
  if (pk::lane_index() == 0) part[pk::wave_index()] = 10 + pk::wave_index();
  pk::sync_block();
  if (pk::lane_index() == 1) out[pk::wave_index()] = part[3 - pk::wave_index()];
}
"""


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("target", ["host", "gfx942"])
def test_one_lane_may_ask_for_the_waves_index(target, rows, device):
    out = torch.zeros(4, dtype=torch.int32, device=device)
    with pk.config(emulate=target):
        pk.Kernel(PARTS, "parts")(out, grid=1, block=(4 * pk.wave_size(device) // rows, rows))
    assert out.tolist() == [13, 12, 11, 10]


def run(*lines, threads=64):
    source = 'extern "C" __global__ void k(int* x) {\nconst int lane = pk::lane_index();\n' + "\n".join(lines) + "\n}"
    x = torch.zeros(threads, dtype=torch.int32)
    pk.Kernel(source, "k")(x, grid=1, block=threads)
    return x


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["if (lane == 0) *x = pk::shuffle(1, 0);"], "k.cpp:3: some lanes"),
        (["if (lane == 3) return;", "*x = pk::wave_reduce(1, pk::Add{});"], "k.cpp:4: some lanes"),
        (["if (lane) pk::shuffle_xor(1, 1);", "pk::sync_block();"], "k.cpp:3: some lanes"),
        (["if (lane < 16) pk::shuffle(1, 0);", "pk::sync_wave();"], "k.cpp:3: some lanes"),
        (["if (lane < 16) pk::shuffle(1, 0);", "else pk::shuffle(2, 0);"], "k.cpp:[34]: some lanes.*at k.cpp:[34]"),
        (["for (int n = 0; n < lane; ++n)", "pk::shuffle(n, 0);"], "k.cpp:4: some lanes"),
    ],
)
def test_a_shuffle_that_some_lanes_skip_names_its_line(lines, message, order):
    with pk.config(shuffle_lanes=order), pytest.raises(pk.DeviceError, match=message):
        run(*lines)


def test_a_block_may_end_within_a_wave_but_not_within_a_reduction():
    assert run("x[threadIdx.x] = pk::wave_reduce(1, pk::Add{}, 16);", threads=48).tolist() == [16] * 48
    with pytest.raises(pk.DeviceError, match=r"k\.cpp:3: .*the block ends within a group"):
        run("x[threadIdx.x] = pk::wave_reduce(1, pk::Add{});", threads=48)
