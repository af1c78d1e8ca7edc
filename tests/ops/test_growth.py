"""At ten times the size, time and memory grow no faster than the job does."""

import functools
import timeit

import pytest
import torch
from op_calls import CALLS, both_passes

import portakern as pk
from portakern.runtime import settings
from portakern.tools import warming

BF16 = torch.bfloat16
NEEDED_BYTES = 20 * 2**30


@pytest.mark.parametrize("name", CALLS)
def test_memory_grows_no_faster_than_the_inputs(name):
    """Nothing is launched, so the lengths can be long. A twentieth is allowed for rounding up to tiles."""

    def sizes(length):
        inputs, asked = CALLS[name].inputs(length, "cpu", learning=True), []
        with settings.override(device=dry, allocate=lambda *a, **k: asked.append(torch.zeros(*a, **k)) or asked[-1]):
            both_passes(CALLS[name], inputs)
        return max(x.numel() for x in inputs), sum(x.nbytes for x in asked)

    dry = warming.like_present(torch.device("cpu"))
    (few_elements, few_bytes), (elements, many_bytes) = sizes(300), sizes(3000)
    assert many_bytes / few_bytes <= 1.05 * max(elements / few_elements, 10)


@pytest.mark.parametrize("name", [name for name in CALLS if "bias" not in name])
def test_time_grows_no_faster_than_the_work(name, gpu):
    def seconds(length):
        inputs = CALLS[name].inputs(length, gpu, learning=True)
        return min(timeit.repeat(lambda: (both_passes(CALLS[name], inputs), torch.cuda.synchronize()), number=1))

    is_quadratic = name in ("attention", "packed attention") or "dot_product" in name
    assert seconds(163840) / seconds(16384) <= 1.5 * (100 if is_quadratic else 10)


# ---- From the benchmark's sizes


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def with_gradients(op, *inputs):
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    upstream = torch.ones_like(op(*inputs))
    return lambda: torch.autograd.grad(op(*inputs), leaves, upstream)


def attention(scale):
    inputs = (normal(4, 2048 * scale, heads, 128) for heads in (32, 8, 8))
    return with_gradients(functools.partial(pk.attention, causal=True), *inputs)


def decode(scale):
    return functools.partial(pk.attention, normal(32, 1, 32, 128), *normal(2, 32, 4096 * scale, 8, 128))


def softmax(scale):
    return with_gradients(pk.softmax, normal(16384 * scale, 8192))


def cross_entropy(scale):
    rows = 8192 * scale
    return with_gradients(pk.cross_entropy, normal(rows, 50257), torch.randint(50257, (rows,), device="cuda"))


def int8_linear(scale):
    return functools.partial(pk.int8_linear, normal(2048 * scale, 4096), pk.quantize(normal(14336, 4096), rotate=True))


def inverse(scale):
    a = normal(4, 8192 * scale, 32, 64, dtype=torch.float32).div_(8)
    return functools.partial(pk.chunked_inverse, a, layout="bsnd")


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def milliseconds(call, repeats):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


@pytest.fixture
def room(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(gpu)[0] < NEEDED_BYTES:
        pytest.skip("it needs 20 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("make", [attention, decode, softmax, cross_entropy, int8_linear, inverse])
def test_ten_times_the_size(make, room):
    small, large, work = make(1), make(10), 100 if make is attention else 10
    assert peak_bytes(large) <= 1.01 * 10 * peak_bytes(small)  # a hundredth for rounding up to tiles
    # Both sides do as much work, so a power limit or another process slows them alike.
    rounds = [(milliseconds(small, work), milliseconds(large, 1)) for _ in range(3)]
    repeated, at_once = map(min, zip(*rounds, strict=True))
    assert at_once <= 1.25 * repeated
