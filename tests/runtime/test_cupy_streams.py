"""Streams that are not torch's own: dropped while busy, and CuPy's default one for each thread."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import portakern as pk
from portakern.runtime import cupy_streams

# In a process of its own, since the fault that it guards against is a GPU that never finishes.
DROPPED = """
import cupy, torch, portakern as pk

x = torch.randn(4, 8, 1024, 4, 128, device="cuda", dtype=torch.half)
ops = [pk.softmax, lambda x: pk.attention(x, x, x, causal=True), lambda x: pk.attention(x[:1, :1], x[:1], x[:1])]
for kind in (cupy.from_dlpack, lambda tensor: tensor):
    for op in ops:
        inputs, expected, results = list(map(kind, x)), list(map(op, x)), []
        torch.cuda.synchronize()
        for n in range(40):
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(2_000_000)
                results.append(op(inputs[n % 4]))
        torch.cuda.synchronize()
        # Whoever hands torch a stream must keep it while temporaries are in use on it, as attention's are.
        if kind is cupy.from_dlpack or op is pk.softmax:
            assert all(torch.equal(torch.from_dlpack(result), expected[n % 4]) for n, result in enumerate(results))
"""


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def test_streams_that_are_dropped_while_busy(cupy):
    subprocess.run([sys.executable, "-c", DROPPED], check=True, timeout=60)


def test_idle_streams_are_let_go(cupy):
    for _ in range(20):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            pk.softmax(cupy.ones(8, cupy.float32))
        stream.synchronize()
    assert len(cupy_streams._busy) == 1


@pytest.mark.parametrize("queries", [1, 1024], ids=["partial results", "job counter"])
def test_the_per_thread_stream_from_four_threads(cupy, gpu, queries):
    x = torch.randn(4, 2, 1024, 32, 128, device=gpu, dtype=torch.half)
    expected = [pk.attention(part[:, :queries], part, part) for part in x]
    torch.cuda.synchronize()

    def work(n):
        with cupy.cuda.Stream.ptds as stream:
            source, copies = cupy.asarray(x[n].cpu().numpy()), []
            for _ in range(30):
                part = source.copy()  # the op must wait for this, and the next copy for the op
                copies.append(pk.attention(part[:, :queries], part, part).copy())
            stream.synchronize()
        return copies

    with ThreadPoolExecutor(4) as pool:
        for copies, right in zip(pool.map(work, range(4)), expected, strict=True):
            assert all(torch.equal(torch.from_dlpack(copy), right) for copy in copies)
