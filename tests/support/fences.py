"""Trials in which a stray read shows too: on the CPU, each tensor lies against memory that nothing may touch."""

import contextlib
import ctypes
import math
import mmap

import torch

from portakern.runtime import settings
from portakern.suite.case import Trial

FENCE_BYTES = 16 * 2**20
POISON, ALIGNMENT = 0xFF, 16

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def between_fences(size):
    """Whole pages of poison, at least `size` bytes. Touching their neighbours ends the process with SIGSEGV."""
    size = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * FENCE_BYTES, flags=mmap.MAP_PRIVATE)
    inside = torch.frombuffer(memory, dtype=torch.uint8, offset=FENCE_BYTES, count=size)
    for start in (inside.data_ptr() - FENCE_BYTES, inside.data_ptr() + size):
        assert _mprotect(start, FENCE_BYTES, 0) == 0
    return inside.fill_(POISON)


class FencedTrial(Trial):
    """A tensor can touch only one of its fences: the first if the seed is odd. On a GPU it has the suite's guards."""

    def __init__(self, device, seed):
        super().__init__(device, seed)
        self._touches_first, self._margins = seed % 2, []

    def empty(self, shape, *, dtype, device=None):
        if self.device.type != "cpu":
            return super().empty(shape, dtype=dtype, device=device)
        size = math.prod(shape) * dtype.itemsize
        memory = between_fences(size)
        start = 0 if self._touches_first else (len(memory) - size) // ALIGNMENT * ALIGNMENT
        self._margins += [memory[:start], memory[start + size :]]
        return memory[start : start + size].view(dtype).view(shape)

    @contextlib.contextmanager
    def guarding(self):
        """The ops' own results and temporaries come from here too."""
        try:
            with settings.override(allocate=self.empty):
                yield self
            self.check_guards()
            assert all((margin == POISON).all() for margin in self._margins), "a kernel wrote outside its tensor"
        finally:
            self._margins.clear()
            self.forget_tensors()
