"""Prints the manual's table of first calls: how long each takes in a new process, compiling and from the disk cache."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from figures import markdown

import portakern as pk

PROCESSES = 3


def first_calls(cache: str) -> dict[str, float]:
    os.environ |= {"PORTAKERN_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache of its own
    device, seconds = torch.accelerator.current_accelerator(), {}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        torch.accelerator.synchronize()
        start, result = time.perf_counter(), call()
        torch.accelerator.synchronize()
        seconds[name] = time.perf_counter() - start
        return result

    q = torch.randn(2, 2048, 16, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    x, gates = q.detach(), torch.rand(2, 2048, 16, device=device)
    values, scales = torch.ones(512, 4096, dtype=torch.int8, device=device), torch.ones(512, device=device)
    triangles, decay = torch.randn(4096, 128, 128, device=device) / 100, -gates
    pk.softmax(gates)  # so that no row pays for loading the compiler, or for starting autograd
    (2 * q).backward(x)

    out = timed("attention forward", lambda: pk.attention(q, q, q, causal=True))
    timed("attention backward", lambda: out.backward(x))
    timed("softmax", lambda: pk.softmax(x.view(-1, 4096)))
    timed("`int8_matmul`", lambda: pk.int8_matmul(values, values, scales, scales, out_dtype=x.dtype))
    timed("inverse, C = 128", lambda: pk.chunked_inverse(triangles))
    out = timed("gated delta rule", lambda: pk.gated_delta_rule(q, q, q, decay, gates, normalize_qk=True))
    timed("its backward pass", lambda: out.backward(x))
    return seconds


def in_new_processes(caches: list[str]) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(len(caches), maxtasksperchild=1) as pool:
        runs = pool.map(first_calls, caches, chunksize=1)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        caches = [os.path.join(folder, str(number)) for number in range(PROCESSES)]
        compiling, cached = in_new_processes(caches), in_new_processes(caches)
    rows = ([name, f"{compiling[name]:.1f}", f"{1000 * cached[name]:.0f}"] for name in compiling)
    print(markdown(["First call", "Seconds, compiling", "Milliseconds, from the disk cache"], rows), end="")
