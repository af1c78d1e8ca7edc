"""Calls with ever new lengths compile nothing after a warm-up, and leak nothing. `--calls 100000` is the long mode."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import random
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from op_calls import CALLS, Call, both_passes, normal

import portakern as pk
from portakern.ops import op
from portakern.ops.attention import forward as attention_forward
from portakern.ops.int8 import product
from portakern.ops.plan import Plan
from portakern.runtime import launch, settings, targets
from portakern.runtime.drivers.dry import DryDevice

ROUNDS = 5
SCORES = Call(pk.softmax, lambda T: [normal(3, T)], (0,))  # here the length is that of a row


class _HeapFigures(ctypes.Structure):  # glibc's mallinfo2
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2))
    _fields_ += (("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def all_plans():
    return [found.plans for found in gc.get_objects() if type(found) is op.Op]


def warm_up_lengths(longest):
    """A length chooses its kernel by the range that it is in, and by whether rows are whole vectors."""
    near_powers = (2**power + odd for power in range(longest.bit_length()) for odd in (0, 1, 8))
    return sorted({*near_powers, *range(16, min(longest, 384) + 1, 16)})


def holdings(device):
    """What the process holds beside its plans and what it remembers of making them, which have limits of their own."""
    for found in all_plans():
        found.clear()
    for remembering in (attention_forward._splits, product._choice, launch._maker):
        assert remembering.cache_info().maxsize
        remembering.cache_clear()
    sys._clear_type_cache()  # it keeps up to 4,096 names that C code has looked up
    gc.collect()
    torch.cuda.empty_cache()  # each segment that torch keeps for later has host memory and mappings too
    held = {
        "Python blocks": sys.getallocatedblocks(),
        "open files": len(os.listdir("/proc/self/fd")),
        "mappings": len(Path("/proc/self/maps").read_bytes().splitlines()),
    }
    if describe_heap := getattr(ctypes.CDLL(None), "mallinfo2", None):
        describe_heap.restype = _HeapFigures
        figures = describe_heap()
        held["heap bytes"] = figures.in_use + figures.mapped
    if device.type == "cuda":
        held["device bytes"] = torch.cuda.memory_allocated(device)
    return held


def growth_over(count, device):
    """It needs a process of its own, since it leaves no kernel able to compile."""
    calls, draw, longest = [*CALLS.values(), SCORES], random.Random(0), 4096 if device.type == "cuda" else 70

    def refuse(kernel, *_):
        raise AssertionError(f"it compiled {kernel.name} {kernel.defines}")

    def run(count):
        for call in itertools.islice(itertools.cycle(calls), count):
            with device:  # drawing them on the CPU, or seeding torch again, would take most of the time
                inputs = call.inputs(draw.randint(1, longest), device, seed=None, learning=draw.random() < 0.25)
            both_passes(call, inputs)

    for call, length in itertools.product(calls, warm_up_lengths(longest)):
        both_passes(call, call.inputs(length, device, learning=True))
    pk.Kernel.build = refuse
    # Allocators keep some of what a peak took. Equal rounds have equal peaks, so only a leak grows after the first.
    run(count // ROUNDS)
    before = holdings(device)
    for done in range(1, ROUNDS + 1):
        run(count // ROUNDS)
        growth = {name: value - before[name] for name, value in holdings(device).items()}
        print(f"after {done * count // ROUNDS} calls: {growth}", flush=True)
    return growth


@pytest.mark.slow
def test_changing_lengths(device, monkeypatch, request):
    # glibc keeps up to 240 kB of freed blocks for each thread, and would count them as in use.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(growth_over, request.config.getoption("calls"), device).result()
    # Each bound is under what one block, or the smallest allocation, for each call would come to in the quick mode.
    allowed = {"Python blocks": 500, "open files": 0, "mappings": 20, "heap bytes": 30000, "device bytes": 0}
    assert {name: value for name, value in growth.items() if value > allowed[name]} == {}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "multiprocessors"), [("sm_90a", 132), ("gfx942", 304)])
def test_the_warm_up_meets_every_kernel_that_a_gpu_would_choose(target, multiprocessors, monkeypatch):
    gpu, launched = DryDevice(targets.find(target), None, multiprocessors, 1024), set()
    monkeypatch.setattr(Plan, "launch", lambda plan, kernel, /, **_: launched.add(kernel))

    def kernels(call, lengths):
        launched.clear()
        for found in plans:
            found.clear()
        for length in lengths:
            both_passes(call, call.inputs(length, "cpu", seed=None, learning=True))
        return {kernel.source for kernel in launched}

    plans, others = all_plans(), [*range(3, 400, 11), 700, 1500, 3000]
    with settings.override(device=gpu):
        for call in (*CALLS.values(), SCORES):
            assert set() < kernels(call, others) <= kernels(call, warm_up_lengths(4096))


def test_the_number_of_plans_has_a_limit(monkeypatch):
    monkeypatch.setattr(op, "MOST_PLANS", 8)
    holdings(torch.device("cpu"))
    for rows in range(1, 30):
        pk.softmax(torch.zeros(rows, 64))
    assert 0 < max(map(len, all_plans())) <= 8


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("target", ["host", "sm_90a"])
def test_one_plan_serves_a_range_of_key_lengths(device, target, masked):
    """As in generation: each cache is new, so its strides change too."""
    q = normal(2, 1, 4, 64).to(device, torch.bfloat16)
    for found in all_plans():
        found.clear()
    with pk.config(emulate=target):
        for keys in (257, 320, 289, 258, 257):
            k, v = (normal(2, 2, keys, 64).to(q).transpose(1, 2) for _ in "kv")
            mask = (torch.arange(keys) > torch.tensor([3, 70])[:, None, None, None]).to(device) if masked else None
            wanted = pk.reference.attention(q.double(), k.double(), v.double(), causal=True, mask=mask)
            got = pk.attention(q, k, v, causal=True, mask=mask)
            torch.testing.assert_close(got.double(), wanted, atol=4e-3, rtol=8e-3)
        assert sum(map(len, all_plans())) == 1
        with pytest.raises(ValueError, match="v must have k's"):
            pk.attention(q, k, torch.cat([v, v[:, :1]], 1), causal=True, mask=mask)
        with pytest.raises(ValueError, match="mask must broadcast"):
            pk.attention(q, k, v, causal=True, mask=torch.ones(2, 1, 1, 258, dtype=torch.bool, device=device))


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_keeps_no_tensor(name, device):
    """Not even until the next collection of cycles, which may be long in coming."""
    made = []

    def allocate(*args, **options):
        tensor = torch.empty(*args, **options)
        made.append(weakref.ref(tensor))
        return tensor

    gc.disable()
    try:
        # New settings make new plans. Autograd's own thread would let go of the gradients a moment after they return.
        with settings.override(allocate=allocate), torch.autograd.set_multithreading_enabled(False):
            inputs = CALLS[name].inputs(21, device, learning=True)
            made += map(weakref.ref, inputs)
            both_passes(CALLS[name], inputs)
        del inputs
        assert [tensor().shape for tensor in made if tensor() is not None] == []
    finally:
        gc.enable()
