"""How long a call takes."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch

from portakern.runtime import torch_internals

_SPIN_CYCLES = 2_000_000  # about a millisecond


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.float32, device=device)


def microseconds(call: Callable[[], object], device: torch.device, repeats: int = 15) -> float:
    """The median time of everything that the call launches, from a cold cache."""
    call()
    if device.type == "cpu":
        return statistics.median(_wall_microseconds(call, 1) for _ in range(3))
    call()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        _cache_filler(device).sum()  # reading leaves no dirty lines for the call to write back
        torch_internals.spin(_SPIN_CYCLES)  # meanwhile the host queues the whole call
        start.record()
        call()
        end.record()
    torch.cuda.synchronize(device)
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


def host_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The mean time for which the call holds up the Python thread, over fewer calls than fill the GPU's queue."""
    torch.cuda.synchronize(device)
    return _wall_microseconds(call, 200)


def _wall_microseconds(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6
