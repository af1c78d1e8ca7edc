"""Attention's tiles: the best that fit the target's registers and shared memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from portakern.ops.attention.problem import Problem
from portakern.ops.shared_memory import first_that_fits, float_rows, leaves_room, that_fit, tile, total_bytes
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.runtime import tuning
from portakern.runtime.targets import Target

FEW_ROWS = 64  # up to here a tile is mostly idle, and the memory sets the pace
_LONG_ROWS = 1024  # from here on, a tall tile's unused rows matter little
_MOST_SUMS = 192  # in a lane's registers
_SMALL_HEAD, _USUAL_HEAD, _WIDE_HEAD = 64, 128, 256
_HEAD_GRAIN = 32
_WAVE_ROWS = 16  # the fewest that a wave multiplies
_SHORT_SECOND_ROUND = 1.75  # jobs for each multiprocessor
_FITS = "It is the largest tile whose sums fit in the registers"
_DECODE_STAGES = 3  # of usual heads; enough bytes on their way to hide the memory's latency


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
        is_lazy = problem.dtype.itemsize == 2 and not target.products_hide_arithmetic
        return {
            **rings, "waves": self.waves, "resident": self.resident, "shared_bytes": size, "rescales_lazily": is_lazy,
        }  # fmt: skip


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
    value_stages: int | None = None  # by default, as many as the keys have

    def config(self, problem: Problem, target: Target) -> dict[str, Any]:
        keys = tile(problem.dtype, self.keys, self.head_size)
        parts = {
            "query_ring": tile(problem.dtype, self.queries, self.head_size).ring(self.query_stages),
            "key_ring": keys.ring(self.key_stages),
            "value_ring": keys.ring(self.key_stages if self.value_stages is None else self.value_stages),
            "statistics_ring": float_rows(problem.statistic_rows, self.queries).ring(self.query_stages),
            "buffers": tile(problem.dtype, self.keys, self.queries, "TurnedTile").array(self.buffers),
        }
        size = total_bytes([*parts.values(), parts["query_ring"]], self.waves, target)  # dO's too
        has_registers = target.asynchronous_products and self.waves % 4 == 0 and self.queries <= 64
        has_registers |= self.value_stages == 0
        return {
            **parts, "slice": self.slice, "waves": self.waves, "resident": self.resident, "shared_bytes": size,
            "weight": torch.float32 if has_registers else problem.dtype, "is_crowded": self.value_stages is None,
        }  # fmt: skip


_Tiles = TypeVar("_Tiles", bound=ForwardTiles | BackwardTiles)


def forward_tiles(target: Target, problem: Problem, rows: int, multiprocessors: int) -> ForwardTiles:
    """`rows` is how many a sequence usually has."""
    kind = "attention forward" if rows > FEW_ROWS else "attention decode"
    return _chosen(kind, target, problem, _forward_tilings(target, problem, rows, multiprocessors), _forward_candidates)


def backward_tiles(target: Target, problem: Problem) -> BackwardTiles:
    return _chosen("attention backward", target, problem, _backward_tilings(target, problem), _backward_candidates)


def _chosen(
    kind: str, target: Target, problem: Problem, tilings: Iterator[tuple[_Tiles, str]],
    candidates: Callable[[Target, _Tiles], Iterator[_Tiles]],
) -> _Tiles:  # fmt: skip
    def size(tiles: _Tiles) -> int:
        return tiles.config(problem, target)["shared_bytes"]

    reasons = dict(tilings)
    roomy = [
        tiles for tiles in reasons if problem.dtype.itemsize == 2 and leaves_room(size(tiles), tiles.waves, target)
    ]
    ruled = first_that_fits([*roomy, *reasons], size, target)
    tuning.explain(
        lambda: (
            f"{kind}, {problem.dtype} D={problem.head_size} on {target.name}: {tuning.described(ruled)}. "
            f"{reasons[ruled]}. {list(reasons).index(ruled)} better tilings take too much shared memory."
        )
    )
    if problem.has_costly_scores or problem.dtype.itemsize == 4:  # these need other registers than a tuned call did
        return ruled
    return tuning.choose(kind, target, "16-bit", ruled, lambda: that_fit(candidates(target, ruled), size, target))


def _forward_tilings(
    target: Target, problem: Problem, rows: int, multiprocessors: int
) -> Iterator[tuple[ForwardTiles, str]]:
    """The best first, each with its reason."""
    is_float, is_plain = problem.dtype.itemsize == 4, not problem.has_costly_scores
    is_crowded = _is_crowded(target, problem.head_size, _WIDE_HEAD + _USUAL_HEAD)
    widest = _USUAL_HEAD if is_crowded or is_float else _WIDE_HEAD
    slices = max(ceil_div(problem.value_size, widest), 1)
    head = round_up(problem.head_size, _HEAD_GRAIN)
    value = max(round_up(ceil_div(problem.value_size, slices), _HEAD_GRAIN), _HEAD_GRAIN)
    tiles, is_small = functools.partial(ForwardTiles, head, value), max(head, value) <= _SMALL_HEAD

    if target.asynchronous_products and not is_float:
        keys = 128 if value <= _USUAL_HEAD and is_plain else 64
        if rows <= FEW_ROWS:
            stages = _DECODE_STAGES * (2 if is_small else 1)
            rounds = problem.sequences * problem.heads / problem.group / multiprocessors
            if 1 < rounds < _SHORT_SECOND_ROUND and max(head, value) <= _USUAL_HEAD and is_plain:
                shared = tiles(queries=64, keys=64, waves=4, stages=2 * stages // 3, resident=2)
                yield shared, "A second round would leave the memory idle, so two blocks share each multiprocessor"
            yield tiles(queries=64, keys=64, waves=4, stages=stages), "With few rows, the memory sets the pace"
        else:
            is_large = rows >= _LONG_ROWS and problem.sequences * problem.heads * rows >= _LONG_ROWS * multiprocessors
            if is_large and is_small and is_plain and not problem.rescores:
                tall = tiles(queries=192, keys=keys, waves=12, stages=3, query_stages=2)
                yield tall, "The softmax sets the pace, and a third group of waves hides more of it"
            deep = tiles(queries=128, keys=keys, waves=8, stages=3, query_stages=2)
            yield deep, "Small heads have short jobs, so the next one's queries load early"
            for n in (keys, 64):
                yield tiles(queries=128, keys=n, waves=8, stages=2), "Two groups of waves take turns"
        yield from ((tiles(queries=64, keys=n, waves=4, stages=2), _FITS) for n in (64, 32, 16))
    elif target.matrix == "wmma" and not is_float and (target.bulky_operands or not is_small):
        waves = 8 if rows > FEW_ROWS else 4
        most_keys = waves * (4 if target.bulky_operands and not is_small else 8)
        for n in (most_keys, 16) if max(head, value) <= _USUAL_HEAD else ():
            held = tiles(queries=_WAVE_ROWS * waves, keys=n if is_plain else 16, waves=waves, query_stages=0)
            yield held, "A lane has registers for one block of rows, and the queries stay there"
    elif not (target.bulky_operands or is_float):
        is_tall = rows > FEW_ROWS and max(head, value) <= _USUAL_HEAD and is_plain
        if target.least_waves:
            yield from _with_held_queries(target, tiles, is_tall)
        elif is_tall and target.persistent_blocks:
            deep = tiles(queries=128, keys=128, waves=8, stages=2, query_stages=2)
            yield deep, "Beside the producer, a wave has registers for one block of rows"
            yield tiles(queries=64, keys=64, waves=4, stages=2, resident=2), _FITS
        elif is_tall and is_small and not target.prefetches_in_registers:
            deep = tiles(queries=128, keys=128, waves=4)
            if 2 * deep.config(problem, target)["shared_bytes"] <= target.shared_limit:
                yield deep, "Small heads leave registers for more keys, and a second block still fits"
        if rows > FEW_ROWS and value <= _USUAL_HEAD and is_plain:
            sums_in_lane = value * 2 * _WAVE_ROWS // target.wave_size
            for n in (32,) if target.prefetches_in_registers and sums_in_lane > 64 else (64, 32):
                yield tiles(queries=128, keys=n, waves=4), "Two blocks of rows to a wave halve its reads of keys"
        if head + value <= 2 * _USUAL_HEAD:
            yield tiles(queries=64, keys=64, waves=4), _FITS
    if not is_float and not target.bulky_operands:
        yield tiles(queries=64, keys=32, waves=4), _FITS
    yield from ((tiles(queries=_WAVE_ROWS * waves, keys=16, waves=waves), _FITS) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield tiles(queries=64, keys=16, waves=4, query_stages=0), "Queries are read where they lie, to leave room"


def _is_crowded(target: Target, head_size: int, most: int) -> bool:
    """Whether a slice must be narrow. With a wide head a block has few waves, which hold all its next tiles."""
    return target.bulky_operands or (target.matrix == "wmma" and head_size > most)


def _with_held_queries(
    target: Target, tiles: Callable[..., ForwardTiles], is_tall: bool
) -> Iterator[tuple[ForwardTiles, str]]:
    for keys in (64, 32, 16):
        held = tiles(queries=128 if is_tall else 64, keys=keys, waves=4, query_stages=0)
        if held.head_size <= _WIDE_HEAD:
            yield (
                replace(held, stages=1 + target.lands_tiles_directly),
                "Queries in registers leave room for a second block",
            )


def _backward_tilings(target: Target, problem: Problem) -> Iterator[tuple[BackwardTiles, str]]:
    """The best first, each with its reason."""
    is_float, is_plain = problem.dtype.itemsize == 4, not problem.has_costly_scores
    head = max(power_of_two_from(max(problem.head_size, problem.value_size)), _SMALL_HEAD)
    width = min(head, _SMALL_HEAD if _is_crowded(target, head, _USUAL_HEAD) or is_float else _USUAL_HEAD)
    tiles = functools.partial(BackwardTiles, head, slice=width)

    if target.asynchronous_products and not is_float:
        if head <= _USUAL_HEAD and is_plain:
            wide = tiles(queries=64 * _USUAL_HEAD // head, keys=128, waves=8, query_stages=2, buffers=2)
            yield wide, "Two groups of waves take turns"
        columns = width if is_plain else _SMALL_HEAD
        yield tiles(slice=columns, queries=64, keys=64, waves=4, query_stages=2, buffers=2), _FITS
    if not (target.bulky_operands or is_float):
        stages = 1 if target.prefetches_in_registers else 2
        if target.wave_size == 64 and is_plain:
            for queries in (64, 32):
                yield (
                    tiles(queries=queries, keys=128, waves=8, value_stages=0),
                    "Values in registers leave room for 8 waves",
                )
        lanes_to_spare = target.wave_size == 64 or not target.prefetches_in_registers or width == _SMALL_HEAD
        if lanes_to_spare and is_plain:
            for queries in (64, 32) if target.copy == "cp_async" and head == _USUAL_HEAD else ():
                wide = tiles(queries=queries, keys=128, waves=8, query_stages=stages)
                yield wide, "Twice the keys halve the atomic additions, and each wave's share of dQ"
            yield from ((tiles(queries=32, keys=64, waves=4, query_stages=n), _FITS) for n in (stages, 1))
    yield from ((tiles(queries=16, keys=_WAVE_ROWS * waves, waves=waves), _FITS) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield tiles(queries=16, keys=64, waves=4, key_stages=0), "Keys are read where they lie, to leave room"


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
