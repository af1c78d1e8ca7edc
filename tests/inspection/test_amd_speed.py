"""What can be judged of AMD's speed without a card: bank conflicts, the order of blocks, and the main loops."""

import re
from collections import Counter

import networkx  # comes with torch
import pytest
import torch
from configs import FIRST_TARGETS, slow_but_for
from toolchains import require_inspection

import portakern as pk
from portakern import ops
from portakern.inspection import amd, banks, base
from portakern.ops.attention import family
from portakern.ops.family import Example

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


@pytest.mark.parametrize(("target", "stored_bytes"), [("gfx942", 8), ("gfx1100", 2), ("gfx1201", 16)])
def test_attention_has_no_conflicts(target, stored_bytes):
    q = torch.ones(1, 130, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    with pk.config(emulate=target), banks.slowdowns() as counted:
        pk.attention(q, q, q, causal=True).sum().backward()
        pk.attention(q[:, :1].detach(), q.detach(), q.detach())
    assert {("read", 2), ("read", 16), ("write", stored_bytes)} <= counted.keys()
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


def main_loop(image):
    """How many of each instruction lie on the cycle that has the most matrix instructions."""

    listing = base.disassemble(image, ([path, "--disassemble"] for path in amd.disassemblers()), "")
    lines = re.findall(r"^\t(\w+).*?// ([0-9A-F]+):.*?(?:<\w+\+0x([0-9a-f]+)>)?$", listing, re.MULTILINE)
    names = {int(address, 16) - int(lines[0][1], 16): name for name, address, _ in lines}
    flow = networkx.DiGraph()
    for here, following, (name, _, jump) in zip(names, list(names)[1:], lines, strict=False):
        if jump:
            flow.add_edge(here, int(jump, 16))
        if name not in ("s_branch", "s_endpgm"):
            flow.add_edge(here, following)
    loops = (Counter(names[at] for at in part) for part in networkx.strongly_connected_components(flow))
    return max(loops, key=lambda loop: count_of(loop, "v_mfma|v_wmma"))


def count_of(loop, pattern):
    return sum(count for name, count in loop.items() if re.match(pattern, name))


@pytest.mark.parametrize(
    ("op", "label"), [("attention", "bf16 D=128"), ("attention", "backward bf16 D=128"), ("int8", "scaled bf16")]
)
@pytest.mark.parametrize("name", slow_but_for(FIRST_TARGETS, ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]))
def test_main_loop(name, op, label):
    target = require_inspection(name)
    loop = main_loop(ops.FAMILIES[op].examples[label].kernel_for(target).build(target).image)
    loads = count_of(loop, "global_load|flat_load")
    assert loads == count_of(loop, "global_load_(dwordx4|b128)") > 0
    assert count_of(loop, "v_accvgpr|global_atomic_cmpswap|scratch") == 0
    if "backward" not in label:  # all that goes into LDS came from memory, so the weights stay in registers
        assert count_of(loop, "ds_write|ds_store") == loads
    if target.matrix == "mfma":
        assert count_of(loop, "v_") < 10 * count_of(loop, "v_mfma")


@pytest.mark.parametrize(("name", "head_size"), [("gfx942", 512), ("gfx1100", 512), ("gfx1201", 384)])
def test_wide_heads_go_forward_without_scratch(name, head_size):
    target = require_inspection(name)
    kernel = Example("attention_forward", family.training(torch.bfloat16, head_size)).kernel_for(target)
    assert amd.resources(kernel.build(target), kernel.name).scratch_bytes == 0


@pytest.mark.parametrize("name", ["gfx1100", "gfx1201"])
def test_wide_heads_go_backward_without_scratch(name):
    """Two waves load all five rings' first tiles, which together would fill their registers."""
    target = require_inspection(name)
    kernel = Example("attention_backward", family.training(torch.bfloat16, 256)).kernel_for(target)
    assert amd.resources(kernel.build(target), kernel.name).scratch_bytes == 0
