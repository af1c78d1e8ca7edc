"""Chooses tiles for the three products, and launches the two that make gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from portakern.ops import templates
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import first_that_fits, tile, total_bytes
from portakern.ops.sizes import ceil_div
from portakern.ops.softmax.linear.chunk import Chunk
from portakern.runtime import settings, tuning
from portakern.runtime.dispatch import Site
from portakern.runtime.targets import Target

Role = Literal["logits", "x", "weight"]  # what a product makes: the logits, or the gradient of one of these

_MOST_SPLITS = 32
_STEPS_IN_SPLIT = 12  # writing a split's sums, and reading them again, takes as long as this many steps


@dataclass(frozen=True)
class Tiles:
    rows: int
    cols: int
    depth: int
    wave_rows: int
    wave_cols: int
    stages: int

    def count(self, lines: int, cols: int) -> int:
        return ceil_div(lines, self.rows) * ceil_div(cols, self.cols)

    def config(self, role: Role, dtype: torch.dtype, target: Target) -> dict[str, Any]:
        left = (self.depth, self.rows) if role == "weight" else (self.rows, self.depth)
        right = (self.cols, self.depth) if role == "logits" else (self.depth, self.cols)
        rings = [tile(dtype, *shape).ring(self.stages) for shape in (left, right)]
        size = total_bytes(rings, self.wave_rows * self.wave_cols, target)
        team = {"wave_rows": self.wave_rows, "wave_cols": self.wave_cols}
        return {"left_ring": rings[0], "right_ring": rings[1], **team, "shared_bytes": size, "tf32": is_tf32(dtype)}


_WIDE, _TALL = Tiles(128, 256, 64, 8, 1, 4), Tiles(256, 192, 64, 8, 1, 3)  # the latter takes less shared memory


def is_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and settings.allows_tf32()


def _tilings(role: Role, dtype: torch.dtype, target: Target) -> Iterator[Tiles]:
    """The best first. The logits' team must not split columns, as each wave sums whole rows of a tile."""

    def tiles(rows: int, cols: int, depth: int, wave_rows: int, wave_cols: int, stages: int) -> Tiles:
        waves = (wave_rows * wave_cols, 1) if role == "logits" else (wave_rows, wave_cols)
        return Tiles(rows, cols, depth, *waves, stages)

    stages = 1 if target.prefetches_in_registers else 3
    if dtype.itemsize == 2 and not target.bulky_operands:
        if target.asynchronous_products:
            yield from (_WIDE, Tiles(128, 128, 64, 8, 1, 3))
        elif target.wave_size == 64:  # two waves on each SIMD, from one block
            yield tiles(256, 128, 64, 4, 2, 2 if target.lands_tiles_directly else 1)
        elif target.persistent_blocks or target.prefetches_in_registers:
            yield tiles(128, 128, 64, 4, 2, stages)
        else:
            yield tiles(128, 128, 32, 2, 2, stages)
    small = tiles(64, 32 if target.bulky_operands and dtype.itemsize == 4 else 64, 32, 2, 2, stages)
    yield from (small, replace(small, stages=1))


def choose(role: Role, dtype: torch.dtype, target: Target) -> Tiles:
    tilings = _tilings(role, dtype, target)
    tiles = first_that_fits(tilings, lambda tiles: tiles.config(role, dtype, target)["shared_bytes"], target)
    tuning.explain(
        lambda: f"linear cross-entropy, {role} on {target.name}: {tuning.described(tiles)}, the first to fit."
    )
    return tiles


def choose_with_splits(site: Site, dtype: torch.dtype, rows: int, cols: int, depth: int) -> tuple[Tiles, int]:
    """x's gradient has few tiles and a great depth, so jobs share each tile, in the way that ends soonest."""
    usual = choose("x", dtype, site.target)
    shapes = (usual, _TALL) if usual == _WIDE else (usual,)

    def duration(choice: tuple[Tiles, int]) -> int:
        tiles, splits = choice
        rounds = ceil_div(tiles.count(rows, cols) * splits, site.device.multiprocessors)
        return rounds * tiles.rows * tiles.cols * (ceil_div(depth, tiles.depth * splits) + _STEPS_IN_SPLIT)

    tiles, splits = min(itertools.product(shapes, range(1, _MOST_SPLITS + 1)), key=duration)
    tuning.explain(lambda: f"linear cross-entropy, x: {tuning.described(tiles)} in {splits} splits ends soonest.")
    return tiles, splits


def gradient(
    plan: Plan, role: Role, tiles: Tiles, terms: Any, other: Any, out: Any, chunk: Chunk, *, scale: Any = None,
    ends: bool = True,
) -> None:  # fmt: skip
    """`out` is [splits, lines, K]."""
    config = tiles.config(role, terms.dtype, plan.site.target) | {"transposed": role == "weight"}
    config["loads_early"] = plan.site.target.asynchronous_products and out.itemsize == 2
    plan.launch(
        templates.kernel("linear_loss/gradient", output=out.dtype, **config), terms=terms, other=other,
        **chunk.fields(), scale=scale, out=out, ends=ends, jobs=len(out) * tiles.count(*out.shape[1:]),
    )  # fmt: skip
