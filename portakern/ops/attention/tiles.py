"""Attention's tiles: the best that fit the target's registers and shared memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from portakern.ops.attention.problem import Problem, allows_tf32
from portakern.ops.attention.validation import LARGEST_BACKWARD_HEAD
from portakern.ops.operands import in_whole_vectors
from portakern.ops.shared_memory import (
    SharedType,
    first_that_fits,
    float_rows,
    floats,
    leaves_room,
    split_tile,
    that_fit,
    tile,
    total_bytes,
)
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.runtime import tuning
from portakern.runtime.targets import Target

FEW_ROWS = 64  # up to here a tile is mostly idle, and the memory sets the pace
_LONG_ROWS = 1024  # from here on, a tall tile's unused rows matter little
_MOST_SUMS = 192  # in a lane's registers
_SMALL_HEAD, _USUAL_HEAD, _WIDE_HEAD = 64, 128, 256
_HEAD_GRAIN = 32
_SECTOR_BYTES = 32
_WAVE_ROWS = 16  # the fewest that a wave multiplies
_SHORT_SECOND_ROUND = 1.75  # jobs for each multiprocessor
_FITS = "It is the largest tile whose sums fit in the registers"
_ALONE = "A block has its multiprocessor to itself, so it needs many waves"
_SPLITS = "Floats are split into terms once for all waves, which then multiply them from shared memory"
_SHORT_ROWS = 256
_LONE_WAVES = 8  # on a multiprocessor, by their registers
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
    mask_stages: int | None = None  # by default, a mask is read where it lies
    sides: int | None = None  # for a latent cache: the teams of `waves` in a block, each with a slice of the values
    splits: bool | None = None  # whether floats of K and V are split into terms once for all waves

    def config(self, problem: Problem, target: Target) -> dict[str, Any]:
        stored = torch.int8 if problem.is_quantized else problem.dtype
        buffer = split_tile if self.splits else functools.partial(tile, problem.dtype)
        parts = {
            "query_ring": tile(problem.dtype, self.queries, self.head_size).ring(self.query_stages),
            "key_ring": tile(stored, self.keys, self.head_size).ring(self.stages),
            "value_ring": tile(stored, self.keys, self.value_size).ring(self.stages),
            "mask_ring": _mask_ring(problem, self.queries, self.keys, self.mask_stages),
            "key_buffer": buffer(self.keys, self.head_size),
            "value_buffer": buffer(self.keys, self.value_size),
        }
        shares_buffer = bool(self.sides) or not (target.asynchronous_products or self.splits)
        relays = (self.sides or 1) > 1 and target.asynchronous_products and problem.dtype.itemsize == 2
        narrower = "key_buffer" if self.head_size < self.value_size else "value_buffer"
        has_buffers = problem.is_quantized or self.splits
        unused = (narrower,) * shares_buffer if has_buffers else ("key_buffer", "value_buffer")
        unused += ("value_ring",) * bool(self.sides)
        scratches = self.waves * (self.sides or 1) if target.works_in_scratch else self.waves
        used = [part for name, part in parts.items() if name not in unused]
        size = total_bytes(used + [floats(self.queries)] * relays, scratches, target)
        is_lazy = problem.dtype.itemsize == 2 and not target.products_hide_arithmetic
        return {
            **parts, "waves": self.waves, "resident": self.resident, "shared_bytes": size, "rescales_lazily": is_lazy,
            "stages_mask": bool(self.mask_stages), "latent": bool(self.sides), "relays": relays,
            "shares_buffer": shares_buffer, "depth": _depth(problem.head_size, self.head_size, target),
            "whole_vectors": in_whole_vectors(problem.dtype, problem.value_size),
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
    value_slice: int | None = None  # by default, as wide as the keys' slice
    piece: int | None = None  # of dQ; by default, the whole slice
    mask_stages: int | None = None
    wave_cols: int | None = None
    splits: bool | None = None  # whether floats of Q and dO are split into terms once for all waves

    def keeping_queries(self) -> BackwardTiles:
        """For the pass in which the keys move instead, and so want the stages."""
        return replace(self, key_stages=self.query_stages, query_stages=self.key_stages)

    def config(self, problem: Problem, target: Target) -> dict[str, Any]:
        value_slice = self.value_slice or self.slice
        value_size, value_stages = self.head_size // self.slice * value_slice, self.value_stages
        parts = {
            "query_ring": tile(problem.dtype, self.queries, self.head_size).ring(self.query_stages),
            "gradient_ring": tile(problem.dtype, self.queries, value_size).ring(self.query_stages),
            "key_ring": tile(problem.dtype, self.keys, self.head_size).ring(self.key_stages),
            "value_ring": tile(problem.dtype, self.keys, value_size).ring(
                self.key_stages if value_stages is None else value_stages
            ),
            "statistics_ring": float_rows(problem.statistic_rows, self.queries).ring(max(self.query_stages, 1)),
            "mask_ring": _mask_ring(problem, self.queries, self.keys, self.mask_stages),
            "buffers": tile(problem.dtype, self.keys, self.queries, "TurnedTile").array(self.buffers),
        }
        split = [split_tile(self.queries, cols) for cols in (self.head_size, value_size) if self.splits]
        size = total_bytes([*parts.values(), *split], self.waves, target)
        has_registers = target.asynchronous_products and self.waves % 4 == 0 and self.queries <= 64
        has_registers = (has_registers and not self.piece) or self.value_stages == 0
        return {
            **parts, "slice": self.slice, "waves": self.waves, "resident": self.resident, "shared_bytes": size,
            "weight": torch.float32 if has_registers else problem.dtype, "is_crowded": self.value_stages is None,
            "value_slice": value_slice, "piece": self.piece or self.slice, "is_lean": bool(self.piece),
            "stages_mask": bool(self.mask_stages), "wave_cols": self.wave_cols or 1,
            "depth": _depth(problem.head_size, self.head_size, target),
            "value_depth": _depth(problem.value_size, value_size, target), "splits": bool(self.splits),
            "whole_vectors": in_whole_vectors(problem.dtype, problem.head_size, problem.value_size),
        }  # fmt: skip


def _depth(size: int, tile_cols: int, target: Target) -> int:
    """How far a product goes along a head of that size. Some targets' loads take two steps of it at once."""
    return min(round_up(max(size, 1), 16 if target.asynchronous_products else _HEAD_GRAIN), tile_cols)


def _mask_ring(problem: Problem, queries: int, keys: int, stages: int | None) -> SharedType:
    mask = problem.extras.mask
    return tile(mask.dtype if stages and mask is not None else torch.float16, queries, keys).ring(stages or 0)


_Tiles = TypeVar("_Tiles", bound=ForwardTiles | BackwardTiles)


def forward_tiles(target: Target, problem: Problem, rows: int, multiprocessors: int) -> ForwardTiles:
    """`rows` is how many a sequence usually has."""
    kind = "attention forward" if rows > FEW_ROWS else "attention decode"
    return _chosen(kind, target, problem, _forward_tilings(target, problem, rows, multiprocessors), _forward_candidates)


def backward_tiles(target: Target, problem: Problem, multiprocessors: int, repeatable: bool = False) -> BackwardTiles:
    has_few_keys = problem.sequences * problem.heads * ceil_div(problem.usual_keys, 64) <= multiprocessors
    tilings = _backward_tilings(target, problem, repeatable, has_few_keys)
    return _chosen("attention backward", target, problem, tilings, _backward_candidates)


def is_too_wide(target: Target, problem: Problem) -> bool:
    """Whether the backward pass has no room for the least tile of queries, and so needs padded floats."""
    is_padded = problem.dtype == torch.float32 and problem.head_size == problem.value_size == LARGEST_BACKWARD_HEAD
    if is_padded or target.persistent_blocks or max(problem.head_size, problem.value_size) <= _WIDE_HEAD:
        return False
    sizes = (tiles.config(problem, target)["shared_bytes"] for tiles, _ in _backward_tilings(target, problem))
    return min(sizes) > target.shared_limit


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
    is_unusual = problem.has_costly_scores or problem.is_quantized or getattr(ruled, "sides", None)
    if is_unusual or problem.dtype.itemsize == 4:  # these need other registers than a tuned call did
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

    is_latent = problem.values_in_keys and (problem.value_size < problem.head_size or head > _WIDE_HEAD)
    if is_latent and problem.usual_queries <= FEW_ROWS:
        yield from _latent_tilings(target, problem, rows)
    if suits_lone_waves(problem, rows) and (target.matrix, target.copy) == ("mma", "cp_async"):
        lone = tiles(queries=_WAVE_ROWS, keys=32, waves=1, query_stages=0)
        resident = min(target.shared_limit // lone.config(problem, target)["shared_bytes"], _LONE_WAVES)
        yield replace(lone, resident=resident), "Turning keys into floats sets the pace, so no wave waits for another"
    if target.asynchronous_products and not is_float:
        keys = 128 if value <= _USUAL_HEAD and is_plain else 64
        if problem.is_quantized:
            paired = tiles(queries=64, keys=64, waves=4, stages=_DECODE_STAGES, resident=2)
            if value <= _USUAL_HEAD and 2 * paired.config(problem, target)["shared_bytes"] <= target.shared_limit:
                yield paired, "One block turns its keys into floats while another multiplies"
        elif rows <= FEW_ROWS:
            stages = _DECODE_STAGES * (2 if is_small else 1)
            rounds = problem.sequences * problem.heads / problem.group / multiprocessors
            if 1 < rounds < _SHORT_SECOND_ROUND and max(head, value) <= _USUAL_HEAD and is_plain:
                shared = tiles(queries=64, keys=64, waves=4, stages=2 * stages // 3, resident=2)
                yield shared, "A second round would leave the memory idle, so two blocks share each multiprocessor"
            if is_small and is_plain:
                yield tiles(queries=64, keys=128, waves=4, stages=_DECODE_STAGES), "A step should bring enough bytes"
            yield tiles(queries=64, keys=64, waves=4, stages=stages), "With few rows, the memory sets the pace"
        else:
            if problem.has_matrix_mask and problem.queries > FEW_ROWS:
                for stages in (3, 2):
                    staged = tiles(queries=128, keys=64, waves=8, stages=stages, mask_stages=stages)
                    yield staged, "The mask's tiles load ahead, as the keys' do"
            if is_plain and keys == 128 and not problem.is_uneven and problem.keys <= 3 * keys:
                keys = max(round_up(ceil_div(problem.keys, max(ceil_div(problem.keys, keys), 1)), 16), 64)
                if is_small and rows <= _SHORT_ROWS:
                    short = tiles(queries=64, keys=keys, waves=4, stages=2, query_stages=2, resident=2)
                    yield short, "Jobs are so short that one block should work while another starts"
            is_large = rows >= _LONG_ROWS and problem.sequences * problem.heads * rows >= _LONG_ROWS * multiprocessors
            if is_large and is_small and is_plain and not problem.rescores:
                tall = tiles(queries=192, keys=keys, waves=12, stages=3, query_stages=2)
                yield tall, "The softmax sets the pace, and a third group of waves hides more of it"
            jobs = problem.sequences * problem.heads * ceil_div(rows, 192)
            straddles = problem.head_size * problem.dtype.itemsize % _SECTOR_BYTES != 0
            is_worth = round_up(rows, 192) < round_up(rows, 128) * (1.25 if straddles else 1)
            if (
                max(head, value) == 96
                and is_worth
                and jobs >= 2 * multiprocessors
                and is_plain
                and not problem.rescores
            ):
                tall = tiles(queries=192, keys=min(keys, 96), waves=12, stages=3, query_stages=2)
                yield tall, "A tall tile fits the rows better, or spares a cache whose sectors the keys straddle"
            for stages in (3, 2):
                deep = tiles(queries=128, keys=keys, waves=8, stages=stages, query_stages=2)
                yield deep, "Two groups of waves take turns, and the next job's queries load early"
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
    if _suits_splitting(target, problem) and rows > FEW_ROWS:
        for keys, stages in ((64, 2), (64, 1), (48, 1)) if is_plain else ((32, 2),):
            yield tiles(queries=128, keys=keys, waves=8, stages=stages, splits=True), _SPLITS
    if is_float and target.persistent_blocks and rows > FEW_ROWS and is_plain:
        for queries in (256, 128)[not is_small or rows < _LONG_ROWS :]:
            yield tiles(queries=queries, keys=32, waves=8, stages=2), _ALONE
    if not is_float and not target.bulky_operands:
        yield tiles(queries=64, keys=32, waves=4), _FITS
    yield from ((tiles(queries=_WAVE_ROWS * waves, keys=16, waves=waves), _FITS) for waves in (4, 2, 1))
    if is_float and not target.persistent_blocks:
        yield tiles(queries=64, keys=16, waves=4, query_stages=0), "Queries are read where they lie, to leave room"


def _suits_splitting(target: Target, problem: Problem) -> bool:
    is_exact = problem.dtype == problem.cache_dtype == torch.float32 and not allows_tf32(problem.dtype)
    return is_exact and target.asynchronous_products


def suits_lone_waves(problem: Problem, rows: int) -> bool:
    is_narrow = max(problem.head_size, problem.value_size) <= _USUAL_HEAD and problem.dtype.itemsize == 2
    return problem.is_quantized and rows <= _WAVE_ROWS and is_narrow and not problem.values_in_keys


def _latent_tilings(target: Target, problem: Problem, rows: int) -> Iterator[tuple[ForwardTiles, str]]:
    is_wide = target.asynchronous_products and problem.dtype.itemsize == 2
    sides = power_of_two_from(ceil_div(problem.value_size, _WIDE_HEAD if is_wide else _USUAL_HEAD))
    value = round_up(ceil_div(problem.value_size, sides), _SMALL_HEAD)
    tiles = functools.partial(ForwardTiles, max(round_up(problem.head_size, _SMALL_HEAD), sides * value), value)
    if sides > (2 if is_wide else 4):
        return
    stage_counts = (4, 3, 2) if is_wide else _stage_counts(target)[::-1]
    wave_counts = (4,) if is_wide else (2, 1) if rows > _WAVE_ROWS or target.matrix == "plain" else (1,)
    key_counts = (64, 32) if is_wide else (16,) if target.bulky_operands else (32, 16)
    for waves, keys, stages in itertools.product(wave_counts, key_counts, stage_counts):
        shared = tiles(queries=_WAVE_ROWS * waves, keys=keys, waves=waves, stages=stages, sides=sides)
        yield shared, "The values are in the keys' tile, which teams share"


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


def _backward_tilings(
    target: Target, problem: Problem, repeatable: bool = False, has_few_keys: bool = False
) -> Iterator[tuple[BackwardTiles, str]]:
    """The best first, each with its reason."""
    is_float, is_plain = problem.dtype.itemsize == 4, not problem.has_costly_scores
    head = round_up(max(problem.head_size, problem.value_size), _SMALL_HEAD)
    width = min(head, _SMALL_HEAD if _is_crowded(target, head, _USUAL_HEAD) or is_float else _USUAL_HEAD)

    def tiles(most: int = width, **rest: Any) -> BackwardTiles:
        """With slices of at most that many columns."""
        slices = ceil_div(head, most)
        of_key, of_value = (round_up(ceil_div(n, slices), _SMALL_HEAD) for n in (problem.head_size, problem.value_size))
        return BackwardTiles(slices * of_key, of_key, value_slice=None if of_value == of_key else of_value, **rest)

    if target.asynchronous_products and not is_float:
        is_light = problem.options.softcap == 0 and (not problem.is_masked or problem.has_matrix_mask)
        in_turns = functools.partial(tiles, keys=128, waves=8, query_stages=2, buffers=2)
        if head == _USUAL_HEAD + _SMALL_HEAD and problem.value_size <= _USUAL_HEAD and is_plain and not repeatable:
            yield in_turns(head, queries=64, piece=_SMALL_HEAD), "With dQ in pieces, the sums fit without slices"
        if _USUAL_HEAD < head <= _WIDE_HEAD and problem.options.softcap == 0:
            across = BackwardTiles(_WIDE_HEAD, _WIDE_HEAD, 64, 64, waves=8, query_stages=2, buffers=2, wave_cols=2)
            yield across, "Two groups of waves share the keys, and each sums half of their columns"
        if head <= _USUAL_HEAD and is_light and not is_plain:
            staged = in_turns(queries=64, mask_stages=2 if problem.has_matrix_mask else None)
            yield staged, "Two groups of waves take turns"
        if head <= _USUAL_HEAD and is_plain:
            yield in_turns(queries=64 * _USUAL_HEAD // head), "Two groups of waves take turns"
        columns = width if is_plain else _SMALL_HEAD
        yield tiles(columns, queries=64, keys=64, waves=4, query_stages=2, buffers=2), _FITS
    if _suits_splitting(target, problem) and head <= _USUAL_HEAD:
        if has_few_keys:
            yield tiles(queries=32, keys=64, waves=4, query_stages=2, splits=True), "Small jobs fill more of the device"
        yield tiles(head, queries=32 * _SMALL_HEAD // head, keys=128, waves=8, query_stages=2, splits=True), _SPLITS
        yield tiles(head, queries=16, keys=128, waves=8, splits=True), _SPLITS
    if is_float and target.persistent_blocks and is_plain:
        for queries, stages in ((64, 2), (32, 2), (32, 1))[head > _SMALL_HEAD or not allows_tf32(problem.dtype) :]:
            yield tiles(queries=queries, keys=128, waves=8, query_stages=stages, buffers=stages), _ALONE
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
        if problem.head_size == problem.value_size == LARGEST_BACKWARD_HEAD:
            yield tiles(queries=16, keys=64, waves=4, key_stages=0, query_stages=0), "So are the queries"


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
