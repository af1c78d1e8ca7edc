"""Chooses the chunk size, and each kernel's waves and stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from portakern.ops import shared_memory
from portakern.ops.shared_memory import SharedType, float_rows, floats, tile
from portakern.ops.sizes import power_of_two_from
from portakern.runtime import settings
from portakern.runtime.targets import Target

LARGEST_HEAD = 256
STATE_FACTORS, PAIR_FACTORS = 4, 7  # their rows, as in gates.h

_SMALLEST_HEAD = 32
_BLOCK = 16  # a wave's share of the tokens, or of the values
_PART_BYTES = 128  # of a row: the narrowest slice of a tile
_ROW_BYTES = 256  # of a key. With more, the state and its operands crowd a lane's registers
_CROWDED_BYTES = 16  # of a key, for each lane of a wave. Bulky operands, or staging exact states, count twice
_RECURRENCE_FLOATS = 8192  # of the state, in one block
_GROUP = 4  # the waves of an asynchronous product


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and settings.allows_tf32()


def exact_enough(target: Target, dtype: torch.dtype) -> Target:
    """RDNA 3's matrix unit pulls its sums towards zero, which adds up in an fp32 state that does not decay."""
    if (target.wave_size, target.generation) != (32, 3) or dtype != torch.float32 or allows_tf32(dtype):
        return target
    return next(older for older in target.and_older() if older.matrix == "plain")


def padded(size: int) -> int:
    return max(power_of_two_from(size), _SMALLEST_HEAD)


def recurrence(target: Target, D: int, Dv: int) -> dict[str, int]:
    """That kernel's part of the config. Its blocks load, sum and store in turn, so several must be resident."""
    cols = min(_RECURRENCE_FLOATS // padded(D), padded(Dv), 64)
    return {"key_size": padded(D), "cols": cols, "resident": 2 if target.bulky_operands else 3, "chunk": 1}


@dataclass(frozen=True)
class Tiles:
    """Each method gives the part of a kernel's config that is its own."""

    target: Target
    dtype: torch.dtype
    key_size: int
    value_size: int
    chunk: int

    @classmethod
    def choose(cls, target: Target, dtype: torch.dtype, D: int, Dv: int) -> Tiles:
        """A longer chunk takes fewer steps and records fewer states, but needs more registers and shared memory."""
        row_bytes, is_16_bit = padded(D) * dtype.itemsize, dtype.itemsize == 2
        if target.bulky_operands:
            longest = 32 if is_16_bit and row_bytes <= (_ROW_BYTES if target.least_waves else _ROW_BYTES // 2) else 16
        elif target.prefetches_in_registers and not target.lands_tiles_directly:
            longest = 32 if is_16_bit and row_bytes <= _ROW_BYTES else 16
        else:
            longest = (64 if row_bytes <= _ROW_BYTES else 32) if is_16_bit else 16
        candidates = [cls(target, dtype, padded(D), padded(Dv), chunk) for chunk in (64, 32, 16) if chunk <= longest]
        return shared_memory.first_that_fits(candidates, cls._least_bytes, target)

    def widths(self) -> list[int]:
        """The waves that a scan may have, from the most down. Each takes 16 of the values' features."""
        least = max(self.chunk // _BLOCK, min(_GROUP, self.value_size // _BLOCK))
        # Beside a producer, a second group would cost each lane some registers.
        is_crowded = self.target.persistent_blocks and self.key_size * self.dtype.itemsize > _ROW_BYTES
        most = max(min(self.value_size // _BLOCK, _GROUP if is_crowded else 2 * _GROUP), least)
        fitting = [waves for waves in (most, least) if self._scan_bytes(waves, 1, 1) <= self.target.shared_limit]
        # With fewer waves, each lane holds more of the tiles that wait in registers. Crowded floats have no room.
        if self.dtype.itemsize > 2 and self._stages() == (1,) and self._is_crowded():
            del fitting[1:]
        return fitting or [max(self.chunk // _BLOCK, least // 2)]

    def scan(self, waves: int, solves: bool, exact: bool) -> dict[str, Any]:
        """Two solvers hold two stages, and need a third to load into."""
        options = [(stages, int(solves)) for stages in self._stages()]
        if solves and self._stages()[0] == 3 and _BLOCK * waves >= 2 * self.chunk:
            options.insert(0, (3, 2))
        stages, solvers = shared_memory.first_that_fits(options, lambda x: self._scan_bytes(waves, *x), self.target)
        return {
            "key_size": self.key_size, "part": min(self.key_size, _PART_BYTES // self.dtype.itemsize), "waves": waves,
            "operands": 1 + self.target.asynchronous_products, "is_crowded": self._is_crowded(exact), "exact": exact,
            "stages": stages, "solvers": solvers, "shared_bytes": self._scan_bytes(waves, stages, solvers),
        }  # fmt: skip

    def solve(self) -> dict[str, Any]:
        waves = self.chunk // _BLOCK
        size = self._bytes([self._tile(self.key_size).ring(2), *self._solver()], waves)
        resident = 1 if self.target.bulky_operands else max(min(self.target.shared_limit // size, 3), 1)
        return {"key_size": self.key_size, "resident": resident, "is_crowded": False, "shared_bytes": size}

    def chunk_gradients(self) -> dict[str, Any]:
        stages = shared_memory.first_that_fits(self._stages(), self._gradient_bytes, self.target)
        return {
            "part": self._gradient_part(), "stages": stages, "shared_bytes": self._gradient_bytes(stages),
            "is_crowded": self.target.bulky_operands and self.dtype.itemsize > 2,
        }  # fmt: skip

    def _is_crowded(self, exact: bool = False) -> bool:
        """Whether a scan's state, with its operands and the tiles that wait beside it, nearly fills the registers."""
        target = self.target
        is_double = target.bulky_operands or (exact and target.stages_results)
        lane_bytes = self.key_size * self.dtype.itemsize * (1 + is_double) // target.wave_size
        return (target.bulky_operands or target.prefetches_in_registers) and lane_bytes >= _CROWDED_BYTES

    def _stages(self) -> tuple[int, ...]:
        if self.target.prefetches_in_registers:
            return (2, 1) if self.target.lands_tiles_directly else (1,)
        return (3, 2, 1)

    def _gradient_part(self) -> int:
        if self.chunk == 64 and self.target.asynchronous_products and min(self.key_size, self.value_size) >= 64:
            return 64
        return 32 if self.chunk > 16 and not self.target.bulky_operands else 16

    def _least_bytes(self) -> int:
        waves = self.widths()[-1]
        return max(self._scan_bytes(waves, 1, 1), self._scan_bytes(waves, 1, 0), self._gradient_bytes(1))

    def _scan_bytes(self, waves: int, stages: int, solvers: int) -> int:
        rings = [self._tile(self.key_size)] * 2 + [self._tile(_BLOCK * waves)]
        if not solvers:
            rings += [self._tile(self.chunk)] * 2 + [float_rows(STATE_FACTORS, self.chunk)]
        beside = self._solver() * solvers or [floats(1)]
        return self._bytes([*(ring.ring(stages) for ring in rings), *beside], waves)

    def _gradient_bytes(self, stages: int) -> int:
        part = self._gradient_part()
        rings = [self._tile(part)] * 5 + [tile(self.dtype, part, part)] * 2 + [float_rows(PAIR_FACTORS, self.chunk)]
        beside = [self._tile(self.chunk).array(4), floats(3 * self.chunk)]
        return self._bytes([*(ring.ring(stages) for ring in rings), *beside], self.chunk // _BLOCK)

    def _solver(self) -> list[SharedType]:
        sides = self.chunk // _BLOCK
        triangle = tile(torch.float32, _BLOCK, _BLOCK).array(sides * (sides + 1) // 2)
        gaps_and_factors = floats(_BLOCK * sides + (STATE_FACTORS + PAIR_FACTORS) * self.chunk + 64)
        return [self._tile(self.chunk).array(2), triangle, gaps_and_factors]

    def _tile(self, cols: int) -> SharedType:
        return tile(self.dtype, self.chunk, cols)

    def _bytes(self, parts: list[SharedType], waves: int) -> int:
        return shared_memory.total_bytes(parts, waves, self.target)
