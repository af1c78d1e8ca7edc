"""Attention's tiles: the best that fit the target's registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from portakern.ops import plans
from portakern.ops.attention.problem import Problem
from portakern.targets import Target

FEW_ROWS = 64  # up to here a tile is mostly idle, and the memory sets the pace


@dataclass(frozen=True)
class ForwardTiles:
    head_size: int
    value_size: int  # of one slice
    queries: int
    keys: int
    waves: int
    stages: int = 1
    query_stages: int = 1
    resident: int = 1

    def shared_bytes(self, itemsize: int) -> int:
        queries = self.query_stages * self.queries * self.head_size
        keys = self.stages * self.keys * (self.head_size + self.value_size)
        return (queries + keys) * itemsize + plans.scratch_bytes(self.waves)


@dataclass(frozen=True)
class BackwardTiles:
    head_size: int
    slice: int
    queries: int
    keys: int
    waves: int
    key_stages: int = 1
    query_stages: int = 1
    buffers: int = 1
    resident: int = 1

    def shared_bytes(self, itemsize: int) -> int:
        rows = 2 * (self.key_stages * self.keys + self.query_stages * self.queries)
        tiles = (rows * self.head_size + self.buffers * self.keys * self.queries) * itemsize
        statistics = plans.round_up(3 * 4 * self.queries * self.query_stages, plans.ALIGNMENT_BYTES)
        return tiles + statistics + plans.scratch_bytes(self.waves)


def forward_tiles(target: Target, problem: Problem, rows: int) -> ForwardTiles:
    """`rows` is how many a sequence usually has."""
    tilings = _forward_tilings(target, problem, rows)
    return plans.first_that_fits(tilings, lambda tiles: tiles.shared_bytes(problem.dtype.itemsize), target)


def backward_tiles(target: Target, problem: Problem) -> BackwardTiles:
    tilings = _backward_tilings(target, problem)
    return plans.first_that_fits(tilings, lambda tiles: tiles.shared_bytes(problem.dtype.itemsize), target)


def _forward_tilings(target: Target, problem: Problem, rows: int) -> Iterator[ForwardTiles]:
    """The best first."""
    is_float = problem.dtype.itemsize == 4
    widest = 128 if target.bulky_operands or is_float else 256
    slices = max(plans.ceil_div(problem.value_size, widest), 1)
    head = plans.round_up(problem.head_size, 32)
    value = max(plans.round_up(plans.ceil_div(problem.value_size, slices), 32), 32)

    if target.asynchronous_products and not is_float:
        keys = 128 if value <= 128 and not problem.is_intricate else 64
        if rows <= FEW_ROWS:
            yield from (ForwardTiles(head, value, 64, n, 4, stages=3) for n in (keys, 64))
        else:
            yield ForwardTiles(head, value, 128, keys, 8, stages=3, query_stages=2)  # small heads have short jobs
            yield from (ForwardTiles(head, value, 128, n, 8, stages=2) for n in (keys, 64))
        yield from (ForwardTiles(head, value, 64, n, 4, stages=2) for n in (64, 32, 16))
    elif not (target.bulky_operands or is_float):
        # Two blocks of rows to a wave halve the reads of shared memory, where their sums fit in its registers.
        if rows > FEW_ROWS and value <= 128 and not problem.is_intricate:
            keys = 32 if target.prefetches_in_registers and value * 32 // target.wave_size > 64 else 64
            yield from (ForwardTiles(head, value, 128, n, 4) for n in (keys, 32))
        if head + value <= 256:
            yield ForwardTiles(head, value, 64, 64, 4)
    if not is_float and not target.bulky_operands:
        yield ForwardTiles(head, value, 64, 32, 4)
    yield from (ForwardTiles(head, value, 16 * waves, 16, waves) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield ForwardTiles(head, value, 64, 16, 4, query_stages=0)


def _backward_tilings(target: Target, problem: Problem) -> Iterator[BackwardTiles]:
    """The best first."""
    is_float = problem.dtype.itemsize == 4
    head = max(plans.power_of_two_from(max(problem.head_size, problem.value_size)), 64)
    width = min(head, 64 if target.bulky_operands or is_float else 128)

    if target.asynchronous_products and not is_float:
        if head <= 128 and not problem.is_intricate:
            yield BackwardTiles(head, width, 8192 // head, 128, 8, query_stages=2, buffers=2)
        yield BackwardTiles(head, 64, 64, 64, 4, query_stages=2, buffers=2)
    if not (target.bulky_operands or is_float):
        stages = 1 if target.prefetches_in_registers else 2
        lanes_to_spare = target.wave_size == 64 or not target.prefetches_in_registers or width == 64
        if lanes_to_spare and not problem.is_intricate:
            if stages > 1 and head == 128:  # twice the keys halve the atomic additions, and each wave's share of dQ
                yield BackwardTiles(head, width, 32, 128, 8, query_stages=stages)
            yield from (BackwardTiles(head, width, 32, 64, 4, query_stages=n) for n in (stages, 1))
    yield from (BackwardTiles(head, width, 16, 16 * waves, waves) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield BackwardTiles(head, width, 16, 64, 4, key_stages=0)
