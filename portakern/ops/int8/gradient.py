"""A quantised layer's gradient to its input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8 import quantizing
from portakern.ops.int8.stored import Stored, grouping, product_dtype, slots, stored
from portakern.ops.op import Op
from portakern.ops.operands import as_source, contiguous, reshaped
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import first_that_fits, tile, total_bytes
from portakern.ops.sizes import ceil_div
from portakern.runtime.dispatch import Site
from portakern.weights import weight_of

_BUSY_SHARE = 0.75  # of the multiprocessors; narrower tiles would keep more at work, but each reads all of x


class _Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    wave_rows: int
    wave_cols: int
    stages: int


def _tilings(site: Site, dtype: torch.dtype, rows_of_group: int, groups: int, N: int) -> Iterator[_Tiles]:
    """The best first."""

    def fills_device(rows: int, cols: int) -> bool:
        return groups * ceil_div(rows_of_group, rows) * ceil_div(N, cols) >= _BUSY_SHARE * site.device.multiprocessors

    target, depth = site.target, 128 // dtype.itemsize
    if target.asynchronous_products and dtype.itemsize == 2:
        for rows in (256, 128):
            if rows_of_group > rows // 2 and fills_device(rows, 128):
                yield _Tiles(rows, 128, 64, 8, 1, 3)
        if fills_device(64, 128):
            yield _Tiles(64, 128, 128, 4, 2, 4)
        yield _Tiles(64, 64 if fills_device(64, 64) else 32, 256, 4, 2, 3)
        yield _Tiles(64, 32, depth, 4, 1, 2)
        return
    stages = 1 if target.prefetches_in_registers else 2
    rows, waves = (32, (2, 2)) if rows_of_group <= 32 else (64, (4, 1) if target.bulky_operands else (2, 2))
    if fills_device(rows, 128) and not target.bulky_operands and dtype.itemsize == 2:
        yield _Tiles(rows, 128, depth, *waves, stages)
    yield _Tiles(rows, 64, depth, *waves, stages)


def _launch(plan: Plan, out: torch.Tensor, upstream: torch.Tensor, weight: Stored, offsets: Any) -> None:
    target, element, (M, N) = plan.site.target, upstream.dtype, out.shape

    def config(tiles: _Tiles) -> dict[str, Any]:
        left = tile(element, tiles.rows, tiles.depth).ring(tiles.stages)
        buffers = tile(element, tiles.depth, tiles.cols).array(2)
        size = total_bytes([left, buffers], tiles.wave_rows * tiles.wave_cols, target)
        team = {"wave_rows": tiles.wave_rows, "wave_cols": tiles.wave_cols}
        return {"left_ring": left, "buffers": buffers, **team, "shared_bytes": size}

    groups = max(min(len(weight.values), M), 1)
    tilings = _tilings(plan.site, element, ceil_div(M, groups), groups, N)
    tiles = first_that_fits(tilings, lambda tiles: config(tiles)["shared_bytes"], target)
    kernel = templates.kernel(
        "int8/gradient", weights=weight.type, output=out.dtype, **grouping(offsets), **config(tiles)
    )
    plan.launch(
        kernel, upstream=as_source(plan, upstream), values=weight.values, scales=weight.scales, offsets=offsets,
        out=out, jobs=slots(M, tiles.rows, offsets) * ceil_div(N, tiles.cols),
    )  # fmt: skip


def _plan(plan: Plan, upstream: Any, values: Any, scales: Any, depth: int, *form_and_offsets: Any) -> Any:
    block, rotated, kind, is_wide, offsets = form_and_offsets
    rows, out = math.prod(upstream.shape[:-1]), plan.empty((*upstream.shape[:-1], depth), upstream.dtype)
    weight = stored(plan, weight_of(values, scales, depth, block, rotated, kind))
    # A rotated weight gives a rotated gradient, which stays in fp32 until it is rotated back.
    written = plan.empty((rows, weight.depth), torch.float32) if rotated else out.view(rows, depth)
    upstream, dtype = reshaped(plan, upstream, (rows, weight.lines)), product_dtype(upstream.dtype, is_wide)
    _launch(plan, written, upstream if upstream.dtype == dtype else contiguous(plan, upstream, dtype), weight, offsets)
    return quantizing.restore(plan, out, written, True) if rotated else out


op = Op(
    "int8_gradient(Tensor upstream, Tensor values, Tensor scales, SymInt depth, int block, bool rotated, "
    "str? kind=None, bool? is_wide=None, Tensor? offsets=None) -> Tensor",
    _plan,
    lambda upstream, values, scales, depth, *_: upstream.new_empty((*upstream.shape[:-1], depth)),
)
