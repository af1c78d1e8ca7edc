"""Chooses tiles for an int8 product, and launches it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from portakern.ops import partial_sums, templates
from portakern.ops.int8.stored import slots
from portakern.ops.operands import in_whole_vectors
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import (
    NOTHING,
    SharedType,
    first_that_fits,
    float_rows,
    floats,
    that_fit,
    tile,
    total_bytes,
)
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime import tuning
from portakern.runtime.dispatch import Site
from portakern.runtime.kernel import Kernel
from portakern.runtime.targets import KIB, Target

OVERFLOWING_DEPTH = 2**31 // 128**2
_MOST_STAGES, _USUAL_STAGES = 12, 4
_RING_BYTES = 170 * KIB  # beyond the usual stages, rings larger than this were slower
_MOST_SUMS = 128  # in a lane's registers
_LEAST_DEPTH_OF_SPLIT = 512
_FEW_ROWS = 32
_WIDTHS = (256, 224, 192, 176, 160, 128, 112, 96, 64, 32)
_WIDEST_IN_SHORT_BLOCKS = 176
_SMALL_TILE_LINES = 192
_WIDE_TILE_BYTES = 128 * KIB

# The cost of a product in microseconds, fitted to Hopper's times for 200 random layers.
_JOB_US, _STEP_US, _SUMMING_US = 1.5, 0.08, 3.5
_LOADED_BYTE_US, _STREAMED_BYTE_US = 3.4e-6, 2.5e-7  # into one multiprocessor; from the device's memory
_PRODUCT_US, _RESULT_US, _SUMMED_PART_US = 1e-7, 1.3e-4, 1.4e-6
_PRODUCTS_IN_READ = 32  # what reading a byte of shared memory costs
_SHORT_BLOCK_EFFORT = 3  # scaling a product of depth 32 takes longer than it does
_CACHED_BYTES, _MISS_SHARE = 3e7, 0.5  # larger operands fall out of the cache before every tile has them


class Form(NamedTuple):
    """As in the config of kernels/int8/matmul.h."""

    a_block: int = 0
    b_block: int = 0
    high_plane: int = False

    @property
    def accumulators(self) -> int:
        return 1 + self.high_plane + bool(self.a_block or self.b_block)

    @property
    def block(self) -> int:
        """The elements of K over which all scales hold, or 0 for the whole row."""
        return min((size for size in (self.a_block, self.b_block) if size), default=0)

    def swapped(self) -> Form:
        return Form(self.b_block, self.a_block)


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    a_high: torch.Tensor | None = None
    a_block_scales: torch.Tensor | None = None
    b_block_scales: torch.Tensor | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    bias: torch.Tensor | None = None


_NAMES = ("a_values", "b_values", "a_high", "a_scales", "b_scales", "scale_a", "scale_b", "bias")  # in the kernel
_SWAPPED_NAMES = ("b_values", "a_values", "a_high", "b_scales", "a_scales", "scale_b", "scale_a", "bias")


@dataclass(frozen=True)
class Tiles:
    rows: int
    cols: int
    depth: int
    wave_rows: int
    wave_cols: int
    stages: int = 1
    resident: int = 1

    def stage(self, form: Form) -> dict[str, SharedType]:
        """What one step loads, by its name in the kernel's config. The left tile comes once for each plane."""
        parts = {}
        for side, lines, block in (("left", self.rows, form.a_block), ("right", self.cols, form.b_block)):
            parts[side] = tile(torch.int8, lines, self.depth, "BlockwiseTile" if form.block == 32 else "SharedTile")
            if block:
                parts[f"{side}_scale"] = float_rows(ceil_div(self.depth, block), lines)
        return parts

    def stage_bytes(self, form: Form) -> int:
        stage = self.stage(form)
        return sum(part.bytes for part in stage.values()) + form.high_plane * stage["left"].bytes

    def config(self, form: Form, target: Target) -> dict[str, Any]:
        parts = {"left_scale_ring": NOTHING, "right_scale_ring": NOTHING}
        parts |= {f"{name}_ring": part.ring(self.stages) for name, part in self.stage(form).items()}
        parts["columns"] = floats(2).array(self.cols)  # a scale and a bias
        planes = [parts["left_ring"]] * form.high_plane
        size = total_bytes([*parts.values(), *planes], self.wave_rows * self.wave_cols, target)
        team = {"wave_rows": self.wave_rows, "wave_cols": self.wave_cols, "resident": self.resident}
        return {**parts, **team, **form._asdict(), "shared_bytes": size}


class Choice:
    """How an [M, K] x [N, K] product is cut into jobs on a target."""

    def __init__(self, target: Target, multiprocessors: int, M: int, N: int, K: int, form: Form) -> None:
        # A tile with more rows than exist is slow to load, and only its columns can be few.
        self.swapped = M <= _FEW_ROWS and _has_wide_tiles(target) and not form.high_plane
        if self.swapped:
            M, N, form = N, M, form.swapped()

        def jobs(tiles: Tiles) -> int:
            return ceil_div(M, tiles.rows) * ceil_div(N, tiles.cols)

        def cost(tiles: Tiles, splits: int) -> float:
            return _microseconds(tiles, form, ceil_div(jobs(tiles) * splits, multiprocessors), splits, M, N, K)

        def best_splits(tiles: Tiles) -> int:
            filling = max(min(multiprocessors // max(jobs(tiles), 1), K // _LEAST_DEPTH_OF_SPLIT), 1)
            return min((1, filling), key=lambda splits: cost(tiles, splits))

        shapes = _tall_shapes(N, form) if self.swapped else _shapes(target, M, form)
        tilings = _deepest(sorted(shapes, key=lambda tiles: cost(tiles, best_splits(tiles))), target, form)
        ruled = first_that_fits(tilings, lambda tiles: tiles.config(form, target)["shared_bytes"], target)
        self.form, self.target, self.cols = form, target, N
        tuning.explain(
            lambda: (
                f"int8, M={M} N={N} K={K} on {target.name}: {tuning.described(ruled)}, with {jobs(ruled)} tiles in "
                f"{best_splits(ruled)} splits. Of those that fit, its estimated time is the least."
            )
        )
        self.tiles = tuning.choose(
            "int8", target, str(form), ruled, lambda: _deepest(_candidates(target, ruled, form), target, form)
        )
        self.splits = best_splits(self.tiles)
        self.jobs = jobs(self.tiles) * self.splits

    def written(self, output: torch.dtype) -> torch.dtype:
        return torch.float32 if self.splits > 1 and output.is_floating_point else output

    def kernel(self, output: torch.dtype, bias: torch.dtype = torch.float32) -> Kernel:
        config = {**self.tiles.config(self.form, self.target), "split": self.splits > 1, "swapped": self.swapped}
        config["whole_vectors"] = not self.swapped and in_whole_vectors(self.written(output), self.cols)
        return templates.kernel("int8/matmul", output=self.written(output), bias=bias, **config)


def _microseconds(tiles: Tiles, form: Form, rounds: int, splits: int, M: int, N: int, K: int) -> float:
    """An estimate that ranks tilings."""
    steps, area, lines = ceil_div(K, tiles.depth * splits), tiles.rows * tiles.cols, tiles.rows + tiles.cols
    effort = form.accumulators * (_SHORT_BLOCK_EFFORT if form.block == 32 else 1)
    misses = 1 + _MISS_SHARE * min((M + N) * K / _CACHED_BYTES, 1)
    loading = _STEP_US + _LOADED_BYTE_US * misses * lines * tiles.depth
    multiplying = _PRODUCT_US * (area + _PRODUCTS_IN_READ * lines) * tiles.depth * effort
    job = _JOB_US + steps * max(loading, multiplying) + _RESULT_US * area
    summing = _SUMMING_US + _SUMMED_PART_US * splits * M * N if splits > 1 else 0
    return math.hypot(rounds * job, _STREAMED_BYTE_US * max(M, N) * K) + summing


def _has_wide_tiles(target: Target) -> bool:
    return target.asynchronous_products and target.shared_limit >= _WIDE_TILE_BYTES


def _wide_tiles(rows: int, cols: int, form: Form) -> Tiles:
    # Deep steps spread their fixed costs, which show beside a small tile, or where nothing multiplies between steps.
    has_scales_for_it = form.block != 32 or cols > 32  # see pk::SharedRows
    is_deep = (rows + cols <= _SMALL_TILE_LINES or form.block > 0) and has_scales_for_it and not form.high_plane
    return Tiles(rows, cols, 256 if is_deep else 128, min(rows // 16, 8), 1)


def _tall_shapes(cols: int, form: Form) -> Iterator[Tiles]:
    return (_wide_tiles(rows, 16 if cols <= 16 else _FEW_ROWS, form) for rows in (64, 128, 256))


def _shapes(target: Target, rows: int, form: Form) -> Iterator[Tiles]:
    if _has_wide_tiles(target):
        widest = (
            _WIDEST_IN_SHORT_BLOCKS if form.block == 32 and not form.high_plane else _WIDTHS[0] // form.accumulators
        )
        for height, cols in itertools.product((64,) if rows <= 64 else (128, 64), _WIDTHS):
            if cols <= widest:
                yield _wide_tiles(height, cols, form)
        return
    roomy = form.accumulators == 1 and not target.bulky_operands
    if roomy and target.wave_size == 64 and rows > 64:  # two waves on each SIMD, from one block
        yield from (Tiles(256, 256, 128, 2, 4), Tiles(256, 128, 128, 4, 2), Tiles(128, 128, 128, 2, 4))
        return
    if roomy and target.persistent_blocks and not target.asynchronous_products and rows > 64:
        square = Tiles(128, 128, 128, 2, 4, stages=2)  # a block has the multiprocessor to itself
        if square.config(form, target)["shared_bytes"] <= target.shared_limit:
            yield square
            return
    height = 32 if rows <= 32 else 128 if form.accumulators == 1 else 64
    usual_depth = 128 if target.wave_size == 64 or height == 32 else 64
    depth = form.block if form.block and target.bulky_operands else max(form.block, usual_depth)
    yield Tiles(height, 128 if roomy and height > 32 else 64, depth, 2, 2)


def _candidates(target: Target, ruled: Tiles, form: Form) -> Iterator[Tiles]:
    if target.asynchronous_products:  # the width was chosen to fill the device, so it stays
        yield from (replace(ruled, depth=depth) for depth in (64, 128, 256))
        return
    for wave_rows, rows, cols, depth in itertools.product((2, 4), (32, 64), (64, 128), (64, 128)):
        if rows * cols // 2 * form.accumulators <= _MOST_SUMS * target.wave_size:
            yield Tiles(wave_rows * rows, cols, depth, wave_rows, 2)


def _deepest(shapes: Iterable[Tiles], target: Target, form: Form) -> Iterator[Tiles]:
    """Each with as many stages as fit, if any do."""
    for shape in shapes:
        most = 1 if target.prefetches_in_registers else _USUAL_STAGES
        if target.lands_tiles_directly and form.block != 32:
            most = 2
        if target.persistent_blocks:
            most = min(max(_RING_BYTES // shape.stage_bytes(form), _USUAL_STAGES), _MOST_STAGES)
        staged = (replace(shape, stages=stages) for stages in range(most, 0, -1))
        yield from itertools.islice(
            that_fit(staged, lambda tiles: tiles.config(form, target)["shared_bytes"], target), 1
        )


@functools.lru_cache(1024)
def _choice(site: Site, M: int, N: int, K: int, form: Form) -> Choice:
    """M is the end of its range, so that new numbers of rows seldom need a new choice, or a new kernel."""
    return Choice(site.target, site.device.multiprocessors, M, N, K, form)


def multiply(plan: Plan, operands: Operands, form: Form, shape: Sequence[int], output: torch.dtype) -> torch.Tensor:
    """The result has that shape."""
    (M, K), N = operands.a.shape, len(operands.b)
    choice = _choice(plan.site, round_up(M, 16 if M <= _FEW_ROWS else 64), N, K, form)
    written = plan.empty((choice.splits, M, N) if choice.splits > 1 else shape, choice.written(output))
    parts, bias = written.view(choice.splits, M, N), torch.float32 if operands.bias is None else operands.bias.dtype
    named: dict[str, Any] = dict(zip(_SWAPPED_NAMES if choice.swapped else _NAMES, operands, strict=True))
    plan.launch(choice.kernel(output, bias), **named, b_high=None, out=parts, jobs=choice.jobs)
    return partial_sums.summed(plan, parts.transpose(0, 1), shape, output) if choice.splits > 1 else written


def multiply_groups(plan: Plan, operands: Operands, offsets: Any, shape: Sequence[int], output: torch.dtype) -> Any:
    """With a scale for each row. b, its scales and the bias have each group's rows in turn."""
    (M, N), K, groups = shape, operands.a.shape[1], max(len(offsets) - 1, 1)
    tiles = _choice(plan.site, round_up(max(ceil_div(M, groups), 1), 64), N * groups, K, Form()).tiles
    out, bias = plan.empty(shape, output), torch.float32 if operands.bias is None else operands.bias.dtype
    kernel = templates.kernel(
        "int8/grouped_matmul", output=output, bias=bias, offset=offsets.dtype, split=False, swapped=False,
        whole_vectors=in_whole_vectors(output, N), **tiles.config(Form(), plan.site.target),
    )  # fmt: skip
    plan.launch(
        kernel, a=operands.a, b=operands.b, scale_a=operands.scale_a, scale_b=operands.scale_b, bias=operands.bias,
        out=out[None], offsets=offsets, jobs=slots(M, tiles.rows, offsets) * ceil_div(N, tiles.cols),
    )  # fmt: skip
    return out
