"""Attention's tiles: the best that fit the target's registers and shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from portakern import tuning
from portakern.ops.attention.problem import Problem
from portakern.ops.shared_memory import first_that_fits, float_rows, that_fit, tile, total_bytes
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.targets import Target

FEW_ROWS = 64  # up to here a tile is mostly idle, and the memory sets the pace
_LONG_ROWS = 1024  # from here on, a tall tile's unused rows matter little
_MOST_SUMS = 192  # in a lane's registers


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

    def config(self, problem: Problem, target: Target) -> dict[str, Any]:
        rings = {
            "query_ring": tile(problem.dtype, self.queries, self.head_size).ring(self.query_stages),
            "key_ring": tile(problem.dtype, self.keys, self.head_size).ring(self.stages),
            "value_ring": tile(problem.dtype, self.keys, self.value_size).ring(self.stages),
        }
        size = total_bytes(rings.values(), self.waves, target)
        return {**rings, "waves": self.waves, "resident": self.resident, "shared_bytes": size}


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

    def config(self, problem: Problem, target: Target) -> dict[str, Any]:
        parts = {
            "query_ring": tile(problem.dtype, self.queries, self.head_size).ring(self.query_stages),
            "key_ring": tile(problem.dtype, self.keys, self.head_size).ring(self.key_stages),
            "statistics_ring": float_rows(problem.statistic_rows, self.queries).ring(self.query_stages),
            "buffers": tile(problem.dtype, self.keys, self.queries, blockwise=True).array(self.buffers),
        }
        size = total_bytes(
            [*parts.values(), parts["query_ring"], parts["key_ring"]], self.waves, target
        )  # dO's and V's
        has_registers = target.asynchronous_products and self.waves % 4 == 0 and self.queries <= 64
        return {
            **parts, "slice": self.slice, "waves": self.waves, "resident": self.resident, "shared_bytes": size,
            "weight": torch.float32 if has_registers else problem.dtype,
        }  # fmt: skip


_Tiles = TypeVar("_Tiles", ForwardTiles, BackwardTiles)


def forward_tiles(target: Target, problem: Problem, rows: int, multiprocessors: int) -> ForwardTiles:
    """`rows` is how many a sequence usually has."""
    kind = "attention forward" if rows > FEW_ROWS else "attention decode"
    return _chosen(kind, target, problem, _forward_tilings(target, problem, rows, multiprocessors), _forward_candidates)


def backward_tiles(target: Target, problem: Problem) -> BackwardTiles:
    return _chosen("attention backward", target, problem, _backward_tilings(target, problem), _backward_candidates)


def _chosen(
    kind: str, target: Target, problem: Problem, tilings: Iterator[_Tiles],
    candidates: Callable[[Target, _Tiles], Iterator[_Tiles]],
) -> _Tiles:  # fmt: skip
    def size(tiles: _Tiles) -> int:
        return tiles.config(problem, target)["shared_bytes"]

    ruled = first_that_fits(tilings, size, target)
    if problem.has_costly_scores or problem.dtype.itemsize == 4:  # these need other registers than a tuned call did
        return ruled
    return tuning.choose(kind, target, "16-bit", ruled, lambda: that_fit(candidates(target, ruled), size, target))


def _forward_tilings(target: Target, problem: Problem, rows: int, multiprocessors: int) -> Iterator[ForwardTiles]:
    """The best first."""
    is_float = problem.dtype.itemsize == 4
    widest = 128 if target.bulky_operands or is_float else 256
    slices = max(ceil_div(problem.value_size, widest), 1)
    head = round_up(problem.head_size, 32)
    value = max(round_up(ceil_div(problem.value_size, slices), 32), 32)

    if target.asynchronous_products and not is_float:
        keys = 128 if value <= 128 and not problem.has_costly_scores else 64
        if rows <= FEW_ROWS:
            stages = 6 if max(head, value) <= 64 else 3
            rounds = problem.sequences * problem.heads / problem.group / multiprocessors
            if 1 < rounds < 1.75 and max(head, value) <= 128 and not problem.has_costly_scores:
                # A second round would leave the memory idle, so two smaller blocks share each multiprocessor.
                yield ForwardTiles(head, value, 64, 64, 4, stages=2 * stages // 3, resident=2)
            yield ForwardTiles(head, value, 64, 64, 4, stages)
        else:
            is_large = rows >= _LONG_ROWS and problem.sequences * problem.heads * rows >= _LONG_ROWS * multiprocessors
            if is_large and max(head, value) <= 64 and not (problem.has_costly_scores or problem.rescores):
                # The softmax sets the pace, and a third group of waves hides more of it.
                yield ForwardTiles(head, value, 192, keys, 12, stages=3, query_stages=2)
            yield ForwardTiles(head, value, 128, keys, 8, stages=3, query_stages=2)  # small heads have short jobs
            yield from (ForwardTiles(head, value, 128, n, 8, stages=2) for n in (keys, 64))
        yield from (ForwardTiles(head, value, 64, n, 4, stages=2) for n in (64, 32, 16))
    elif not (target.bulky_operands or is_float):
        # Two blocks of rows to a wave halve the reads of shared memory, where their sums fit in its registers.
        if rows > FEW_ROWS and value <= 128 and not problem.has_costly_scores:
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
    head = max(power_of_two_from(max(problem.head_size, problem.value_size)), 64)
    width = min(head, 64 if target.bulky_operands or is_float else 128)

    if target.asynchronous_products and not is_float:
        if head <= 128 and not problem.has_costly_scores:
            yield BackwardTiles(head, width, 8192 // head, 128, 8, query_stages=2, buffers=2)
        yield BackwardTiles(head, 64 if problem.has_costly_scores else width, 64, 64, 4, query_stages=2, buffers=2)
    if not (target.bulky_operands or is_float):
        stages = 1 if target.prefetches_in_registers else 2
        lanes_to_spare = target.wave_size == 64 or not target.prefetches_in_registers or width == 64
        if lanes_to_spare and not problem.has_costly_scores:
            if stages > 1 and head == 128:  # twice the keys halve the atomic additions, and each wave's share of dQ
                yield BackwardTiles(head, width, 32, 128, 8, query_stages=stages)
            yield from (BackwardTiles(head, width, 32, 64, 4, query_stages=n) for n in (stages, 1))
    yield from (BackwardTiles(head, width, 16, 16 * waves, waves) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield BackwardTiles(head, width, 16, 64, 4, key_stages=0)


def _stage_counts(target: Target) -> tuple[int, ...]:
    return (2, 3) if target.asynchronous_products else (1,) if target.prefetches_in_registers else (1, 2)


def _forward_candidates(target: Target, ruled: ForwardTiles) -> Iterator[ForwardTiles]:
    rows_of_wave = (16,) if target.asynchronous_products else (16, 32)
    for waves, rows, keys, stages in itertools.product((4, 8), rows_of_wave, (32, 64, 128), _stage_counts(target)):
        if rows * (ruled.value_size + keys) <= _MOST_SUMS * target.wave_size:
            yield replace(ruled, queries=waves * rows, keys=keys, waves=waves, stages=stages)


def _backward_candidates(target: Target, ruled: BackwardTiles) -> Iterator[BackwardTiles]:
    heights = (64, 128) if target.asynchronous_products else (16, 32, 64)
    for waves, queries, stages in itertools.product((4, 8), heights, _stage_counts(target)):
        shares_query_sums = queries * ruled.slice >= 16 * 16 * waves
        if shares_query_sums and 16 * 2 * (ruled.slice + queries) <= _MOST_SUMS * target.wave_size:
            yield replace(ruled, queries=queries, keys=16 * waves, waves=waves, query_stages=stages)
