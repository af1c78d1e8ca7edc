"""How many workers a machine has room for, and how much of a GPU's memory each may take."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from portakern.tools.matrix.plan import Job

GIB = 2**30
_HOST_BYTES = 3 * GIB  # of one worker: torch, a GPU's libraries, a compiler and a case's inputs
_CONTEXT_BYTES = GIB  # what a process takes of a GPU outside torch's allocator
_LEAST_TENSOR_BYTES = GIB  # enough for all but the cases of GPU scale
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Capacity:
    workers: int
    free_bytes: int = 0  # of the GPU, before any worker started
    total_bytes: int = 0

    def fraction(self, workers: int) -> float:
        """Of the GPU's memory, for each one's tensors. These leave room for every context, however full they are."""
        if workers == 1 or not self.total_bytes:
            return 1.0
        return (self.free_bytes / workers - _CONTEXT_BYTES) / self.total_bytes


def of(job: Job, most_workers: int | None = None) -> Capacity:
    workers = most_workers or max(min(cores(), _host_bytes() // _HOST_BYTES), 1)
    if job.level != "hardware" or workers == 1:
        return Capacity(workers)
    if job.device == "cpu":  # an OpenCL device runs the largest cases too, and nothing shares its memory out
        return Capacity(1)
    try:
        free, total = torch.cuda.mem_get_info(job.device)
    except RuntimeError:  # the GPU is full or broken, as each case will report
        return Capacity(1)
    return Capacity(max(min(workers, free // (_CONTEXT_BYTES + _LEAST_TENSOR_BYTES)), 1), free, total)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _host_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # it says "max" where there is none
        return min(installed, int(_CONTAINER_LIMIT.read_bytes()))
    return installed
