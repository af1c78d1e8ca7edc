"""What a pipelined kernel keeps in shared memory, stated once: its config and the tile rule both read these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime.kernel import C_TYPES
from portakern.runtime.targets import KIB, Target

_Tiling = TypeVar("_Tiling")

_WAVE_SCRATCH_BYTES = 2 * KIB  # pk::TeamScratch
_ALIGNMENT_BYTES = KIB  # the most that any part needs
_BARRIER_BYTES = KIB  # of a pipeline that has a producer, with the jobs that it hands over


@dataclass(frozen=True)
class SharedType:
    source: str  # in C++
    bytes: int

    def ring(self, stages: int) -> SharedType:
        return SharedType(f"pk::Ring<{self.source}, {stages}>", stages * self.bytes)

    def array(self, count: int) -> SharedType:
        return SharedType(f"{self.source}[{count}]", count * self.bytes)


NOTHING = SharedType("void", 0)


def tile(dtype: torch.dtype, rows: int, cols: int, kind: str = "SharedTile") -> SharedType:
    return SharedType(f"pk::{kind}<{C_TYPES[dtype]}, {rows}, {cols}>", rows * cols * dtype.itemsize)


def split_tile(rows: int, cols: int) -> SharedType:
    return SharedType(f"pk::SplitTile<{rows}, {cols}>", 3 * tile(torch.bfloat16, rows, cols).bytes)


def float_rows(rows: int, cols: int) -> SharedType:
    return SharedType(f"pk::SharedRows<float, {rows}, {cols}>", round_up(4 * rows * cols, 128))


def floats(count: int) -> SharedType:
    return SharedType(f"pk::Vector<float, {count}>", 4 * count)


def total_bytes(parts: Iterable[SharedType], waves: int, target: Target) -> int:
    """Of those parts, in and beside a pipeline whose team has that many waves. The kernel asserts that it is enough."""
    own = sum(round_up(part.bytes, _ALIGNMENT_BYTES) for part in parts)
    scratch = waves * _WAVE_SCRATCH_BYTES * target.stages_results
    return own + scratch + _BARRIER_BYTES * target.persistent_blocks


def leaves_room(size: int, waves: int, target: Target) -> bool:
    """Whether enough such blocks fit at once for the waves that the target wants."""
    return size * ceil_div(target.least_waves, waves) <= target.shared_pool


def that_fit(tilings: Iterable[_Tiling], size: Callable[[_Tiling], int], target: Target) -> Iterator[_Tiling]:
    return (tiling for tiling in tilings if size(tiling) <= target.shared_limit)


def first_that_fits(tilings: Iterable[_Tiling], size: Callable[[_Tiling], int], target: Target) -> _Tiling:
    for tiling in that_fit(tilings, size, target):
        return tiling
    raise NotImplementedError(f"no tile for this problem fits in {target.shared_limit} bytes of shared memory")
