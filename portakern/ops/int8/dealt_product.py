"""A layer whose activations stay floats. Its weights become floats in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portakern.ops import partial_sums, templates
from portakern.ops.int8 import quantizing
from portakern.ops.int8.stored import Stored, grouping, product_dtype, slots
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import first_that_fits, tile, total_bytes
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime.dispatch import Site

_FP16_HEADROOM = 16.0  # a rotation can make an element sqrt(128) times as large
_ROUND = 128  # of columns, within which they are dealt
_LEAST_DEPTH_OF_SPLIT = 512
_ROWS = (16, 32, 48, 64, 96, 128, 192, 256)


class Tiles(NamedTuple):
    rows: int  # of x
    lines: int  # of the weights
    waves: int
    depth: int
    stages: int
    resident: int = 1
    splits: int = 1

    def config(self, dtype: torch.dtype, site: Site) -> dict[str, Any]:
        ring = tile(dtype, self.rows, self.depth).ring(self.stages)
        ahead = 512 if self.rows <= 128 else 1024  # a longer burst of prefetches holds short steps up
        team = {"lines": self.lines, "waves": self.waves, "ahead": ahead, "resident": self.resident}
        return {"right_ring": ring, **team, "shared_bytes": total_bytes([ring], self.waves, site.target)}


def _tiles(site: Site, dtype: torch.dtype, M: int, groups: int, weight: Stored) -> Tiles:
    target, is_wide = site.target, site.target.asynchronous_products and dtype.itemsize == 2
    usual = ceil_div(M, groups)
    wanted = usual + (groups > 1) * 2 * math.isqrt(usual)  # few groups are two deviations over their mean
    most = 256 if is_wide else 64 if dtype.itemsize == 4 or target.bulky_operands else 128
    rows = min((rows for rows in _ROWS if wanted <= rows <= most), default=most)
    stages = 3 if is_wide else 1 if target.prefetches_in_registers else 2
    # Groups make many short jobs, and a second block has work while one starts.
    resident = 2 if is_wide and groups > 1 and rows <= 48 else 1
    depth = 2 * _ROUND if is_wide and rows <= 64 and resident == 1 else _ROUND
    shapes = Tiles(rows, 128, 8, depth, stages, resident=resident), Tiles(min(rows, 32), 64, 4, _ROUND, 1)
    tiles = first_that_fits(shapes, lambda tiles: tiles.config(dtype, site)["shared_bytes"], target)
    jobs = max(groups * ceil_div(usual, tiles.rows) * ceil_div(weight.lines, tiles.lines), 1)
    splits = min(site.device.multiprocessors // jobs, weight.depth // _LEAST_DEPTH_OF_SPLIT)
    return tiles._replace(splits=max(splits, 1))


def multiply(
    plan: Plan, shape: Sequence[int], x: torch.Tensor, weight: Stored, bias: Any, offsets: Any, block: int | None,
    is_wide: bool,
) -> torch.Tensor:  # fmt: skip
    """Given a block, or 0 for the row, x is first rounded to int8. Against a rotated weight it is rotated too."""
    dtype, M, N = product_dtype(x.dtype, is_wide), len(x), weight.lines
    headroom = _FP16_HEADROOM if weight.rotated and dtype == torch.float16 else 1.0
    dealt = plan.empty((M, round_up(weight.depth, _ROUND)), dtype)
    if block is None:
        quantizing.restore(plan, dealt, x, weight.rotated, factor=1 / headroom, deals=True)
    else:
        values, _, scales = quantizing.quantized(plan, x, block, weight.rotated)
        quantizing.restore(plan, dealt, values, False, scales.T[:M], block, 1 / headroom, deals=True)

    tiles = _tiles(plan.site, dtype, M, max(min(len(weight.values), M), 1), weight)
    out = plan.empty((tiles.splits, M, N), torch.float32) if tiles.splits > 1 else plan.empty(shape, x.dtype)
    kernel = templates.kernel(
        "int8/dealt_matmul", weights=weight.type, output=out.dtype, bias=torch.float32 if bias is None else bias.dtype,
        **grouping(offsets), **tiles.config(dtype, plan.site),
    )  # fmt: skip
    plan.launch(
        kernel, x=dealt, values=weight.values, scales=weight.scales, bias=bias, offsets=offsets, factor=headroom,
        out=out.view(tiles.splits, M, N), jobs=slots(M, tiles.rows, offsets) * ceil_div(N, tiles.lines) * tiles.splits,
    )  # fmt: skip
    return partial_sums.summed(plan, out.transpose(0, 1), shape, x.dtype) if tiles.splits > 1 else out
