"""How many of a kernel's blocks fit on a multiprocessor at once.

A multiprocessor has four SIMDs: it is an SM on NVIDIA, a compute unit on CDNA and a workgroup processor on RDNA.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime.targets import KIB, TARGETS, Target

_SIMDS = 4


@dataclass(frozen=True)
class Occupancy:
    blocks: int
    waves_per_simd: float
    blocks_by_registers: int
    blocks_by_shared_memory: int | None  # None if it has none


class _Limits(NamedTuple):
    registers: int  # of a SIMD, for each lane
    register_grain: int
    waves: int  # on a SIMD
    blocks: int
    shared_grain: int
    reserved_bytes: int = 0  # of shared memory, which each block takes beyond its own


def _nvidia(waves: int, blocks: int) -> _Limits:
    return _Limits(512, 8, waves, blocks, 128, KIB)


_CDNA = _Limits(512, 8, 8, 32, 512)
_SMALL_RDNA = _Limits(1024, 16, 16, 64, KIB)
_LARGE_RDNA = _Limits(1536, 24, 16, 64, KIB)

_LIMITS = {
    "sm_75": _Limits(512, 8, 8, 16, 256),
    **dict.fromkeys(("sm_80", "sm_90a", "sm_100", "sm_103"), _nvidia(16, 32)),
    **dict.fromkeys(("sm_86", "sm_87"), _nvidia(12, 16)),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), _nvidia(12, 24)),
    **dict.fromkeys(("gfx90a", "gfx942"), _CDNA),
    "gfx950": _CDNA._replace(shared_grain=1280),
    **dict.fromkeys(("gfx1030", "gfx1102", "gfx1103", "gfx1150"), _SMALL_RDNA),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _LARGE_RDNA),
}


def of(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy | None:
    """None for an architecture outside the table, or a kernel that does not say how many threads it has."""
    limits = _LIMITS.get(target.name)
    if limits is None or not threads:
        return None
    waves, shared_bytes = ceil_div(threads, target.wave_size), shared_bytes + limits.reserved_bytes
    by_registers = limits.registers // round_up(max(registers, 1), limits.register_grain) * _SIMDS // waves
    architecture = TARGETS[target.name]  # a lowering that is held back still has the whole multiprocessor
    pool = architecture.shared_pool if architecture.vendor == "amd" else architecture.shared_limit
    by_shared = (pool + limits.reserved_bytes) // round_up(shared_bytes, limits.shared_grain) if shared_bytes else None
    blocks = min(by_registers, limits.waves * _SIMDS // waves, limits.blocks)
    blocks = blocks if by_shared is None else min(blocks, by_shared)
    return Occupancy(blocks, blocks * waves / _SIMDS, by_registers, by_shared)
