"""What can be judged of AMD's speed without a card: bank conflicts, the order of blocks, and the main loops."""

import functools
import re
from collections import Counter

import pytest
import torch
from configs import FIRST_TARGETS, slow_but_for
from toolchains import missing, require_inspection

import portakern as pk
from portakern import inspection, ops
from portakern.inspection import amd, banks, main_loop
from portakern.ops.attention import family
from portakern.ops.family import Example
from portakern.runtime.compilers import hip_clang

STRIDED = """
struct Args { int stride; float* out; };
struct alignas(16) Shared { float x[64 * 32]; };
PK_KERNEL(strided, Args, Shared, 64, 1) {
  float* mine = shared.x + pk::thread_index() * args.stride;
  pk::store_vector(mine, pk::Vector<float, 4>{});
  pk::sync_block();
  *args.out = pk::load_vector<4>(mine)[0] + pk::load_vector<1>(mine)[0];
}"""
ORDER = """
extern "C" __global__ void order(int* jobs) { jobs[blockIdx.x] = pk::by_chiplet<3>(blockIdx.x, gridDim.x); }"""


@pytest.mark.parametrize(("stride", "wide", "narrow"), [(0, 1, 1), (4, 1, 4), (8, 2, 8), (32, 8, 32)])
def test_the_counter_sees_conflicts(stride, wide, narrow):
    with pk.config(emulate="gfx942"), banks.slowdowns() as counted:
        pk.Kernel(STRIDED, "strided")(stride, torch.empty(1), grid=1)
    assert counted == {("write", 16): wide, ("read", 16): wide, ("read", 4): narrow}


def conflicts(counted):
    return {access: slowdown for access, slowdown in counted.items() if slowdown != 1}


@pytest.mark.parametrize(("target", "woven_bytes"), [("gfx942", 8), ("gfx1100", 4), ("gfx1201", 8)])
def test_conflicts_of_attention(target, woven_bytes):
    q = torch.ones(1, 130, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    with pk.config(emulate=target), banks.slowdowns() as counted:
        pk.attention(q, q, q, causal=True).sum().backward()
        pk.attention(q[:, :1].detach(), q.detach(), q.detach())
    assert {("read", woven_bytes), ("read", 16), ("write", 16), ("write", 2)} <= counted.keys()
    if (
        target == "gfx1100"
    ):  # the half-waves store dS into neighbouring rows, which the swizzle leaves on the same banks
        assert counted.pop(("write", 2)) < 1.63
    assert conflicts(counted) == {}


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_int8_has_no_conflicts(target):
    a, x = torch.ones(128, 256, dtype=torch.int8), torch.ones(128, 256, dtype=torch.bfloat16)
    with pk.config(emulate=target), banks.slowdowns() as counted:
        pk.int8_matmul(a, a)
        pk.int8_linear(x, pk.quantize(x, block=32), block=32)
    assert counted
    assert conflicts(counted) == {}


@pytest.mark.parametrize("chunk", [16, 64])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_conflicts_of_the_inverse(target, chunk):
    a = torch.zeros(128 // chunk, chunk, chunk, requires_grad=chunk == 64)
    with pk.config(emulate=target), banks.slowdowns() as counted:
        x = pk.chunked_inverse(a)
        if a.requires_grad:
            x.sum().backward()
    if target == "gfx1100" and chunk == 64:  # a lane takes every other float of a row
        assert counted.pop(("read", 4)) < 1.31
    assert ("read", 16) in counted
    assert conflicts(counted) == {}


@pytest.mark.parametrize("count", [5, 48, 61])
def test_runs_of_jobs_share_a_chiplet(count):
    jobs = torch.empty(count, dtype=torch.int32)
    with pk.config(emulate="gfx942"):
        pk.Kernel(ORDER, "order")(jobs, grid=count, block=1)
    assert sorted(jobs.tolist()) == list(range(count))
    chiplets = (jobs.argsort() % 8)[: count // 24 * 24].view(-1, 3)
    assert (chiplets == chiplets[:, :1]).all()


FORWARD, BACKWARD, INT8 = ("attention", "bf16 D=128"), ("attention", "backward bf16 D=128"), ("int8", "scaled bf16")
MAIN_KERNELS = pytest.mark.parametrize("kernel", [FORWARD, BACKWARD, INT8], ids=["forward", "backward", "int8"])
MATRIX_TARGETS = pytest.mark.parametrize(
    "name", slow_but_for(FIRST_TARGETS, ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
)


@functools.cache
def report_on(name, kernel):
    target = require_inspection(name)
    return inspection.inspect_kernel(ops.FAMILIES[kernel[0]].examples[kernel[1]].kernel_for(target), target)


@functools.cache
def loop_of(name, kernel):
    return Counter(line.split()[0] for line in main_loop.instructions(amd.listing(report_on(name, kernel).image)))


def count_of(loop, pattern):
    return sum(count for name, count in loop.items() if re.match(pattern, name))


@MAIN_KERNELS
@MATRIX_TARGETS
def test_main_loop(name, kernel):
    loop = loop_of(name, kernel)
    loads, direct = count_of(loop, "global_load|flat_load"), count_of(loop, "global_load_lds")
    assert loads == count_of(loop, "global_load_(lds_)?(dwordx4|b128)") > 0
    assert count_of(loop, "v_accvgpr|global_atomic_cmpswap|scratch") == 0
    # On RDNA 3, a wave's share of dQ is one block wide, which leaves no neighbouring column to read with it.
    assert count_of(loop, "ds_(read|load)_[ui](8|16)") <= (64 if (name, kernel) == ("gfx1100", BACKWARD) else 0)
    if kernel != BACKWARD:  # all that goes into LDS came from memory, so the weights stay in registers
        assert count_of(loop, "ds_write|ds_store") == loads - direct
    if name.startswith("gfx9"):
        assert count_of(loop, "v_") < 5 * count_of(loop, "v_mfma")


@MAIN_KERNELS
@MATRIX_TARGETS
def test_each_simd_has_two_waves(name, kernel):
    assert report_on(name, kernel).occupancy.waves_per_simd >= 2


@pytest.mark.parametrize(
    ("name", "kernel", "least", "peak"),
    [("gfx942", FORWARD, 1150, 2048), ("gfx950", FORWARD, 1800, 4096), ("gfx942", BACKWARD, 800, 2048),
     ("gfx950", BACKWARD, 1200, 4096), ("gfx942", INT8, 2600, 4096), ("gfx950", INT8, 4500, 8192)],
)  # fmt: skip
def test_modelled_rate(name, kernel, least, peak):
    if not any(hip_clang.llvm_tools("llvm-mca")):
        missing("llvm-mca was not found")
    assert least <= report_on(name, kernel).main_loop.modelled_rate < peak


@MAIN_KERNELS
def test_cdna4_uses_its_own_instructions(kernel):
    loop = loop_of("gfx950", kernel)
    assert count_of(loop, "v_mfma") == count_of(loop, "v_mfma_f32_16x16x32_bf16|v_mfma_i32_16x16x64_i8") > 0
    assert (loop["ds_read_b64_tr_b16"] > 0) == (kernel != INT8)
    if kernel != BACKWARD:
        assert count_of(loop, "global_load") == loop["global_load_lds_dwordx4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "direction", "head_size"),
    [("gfx942", "forward", 512), ("gfx1100", "forward", 512), ("gfx1201", "forward", 384), ("gfx1100", "backward", 256),
     ("gfx1201", "forward", 512), ("gfx1201", "backward", 256)],
)  # fmt: skip
def test_wide_heads_need_no_scratch(name, direction, head_size):
    """Their blocks have only two waves, which share the loading of every ring's next tile."""
    target = require_inspection(name)
    kernel = Example(f"attention_{direction}", family.training(torch.bfloat16, head_size)).kernel_for(target)
    assert amd.resources(kernel.build(target), kernel.name).scratch_bytes == 0
