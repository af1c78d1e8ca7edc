"""Launches the kernels that turn rows of floats into int8, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern import arguments, dispatch
from portakern.ops import templates
from portakern.ops.sizes import ceil_div, round_up

BLOCKS = (32, 128)
ROTATION = 128

RUN = 16  # of one thread
_GROUP = ROTATION // RUN  # of lanes, which exchange values
_USUAL_THREADS, _MOST_THREADS, _MOST_RUNS_HELD = 256, 1024, 2
_NARROW_RUNS = 64  # rows with fewer share a block
_RESIDENT_THREADS = 1024  # about, on a multiprocessor


def padded_depth(depth: int, rotate: bool) -> int:
    return round_up(depth, ROTATION if rotate else RUN)


class _Share(NamedTuple):
    """What a block takes."""

    rows: int
    row_threads: int
    held: int  # runs, by each thread
    most_threads: int


def _wide_share(site: dispatch.Site, runs: int, block: int) -> _Share:
    held = 1 if block else min(ceil_div(runs, _USUAL_THREADS), _MOST_RUNS_HELD)
    most = min(_MOST_THREADS, site.device.most_threads)
    return _Share(1, min(round_up(ceil_div(runs, held), site.target.wave_size), most), held, most)


def _narrow_share(site: dispatch.Site, runs: int) -> _Share | None:
    """With a block to each row, starting the blocks would take longer than the work, and waves would be half idle."""
    threads = round_up(runs, _GROUP)
    rows = site.target.wave_size // _GROUP * max(4 * _GROUP // threads, 1)  # whole waves, and at least three
    applies = runs < _NARROW_RUNS and rows * threads <= site.device.most_threads
    return _Share(rows, threads, 1, rows * threads) if applies else None


class Quantizer:
    """For matrices laid out as `x`. A `block` of 0 is the whole row."""

    def __init__(self, x: torch.Tensor, block: int, rotate: bool, high_plane: bool = False) -> None:
        site = dispatch.site_of(x.device)
        rows, depth = len(x), padded_depth(x.shape[1], rotate)
        self._new_plane, self._has_high_plane = site.allocator((rows, depth), torch.int8), high_plane
        # A block's scales lie together for all the rows, as the product loads them.
        scales_shape = (ceil_div(depth, block), round_up(rows, 4)) if block else (1, rows)
        self._new_scales = site.allocator(scales_shape, torch.float32)

        runs = max(ceil_div(depth, RUN), 1)
        share = _narrow_share(site, runs) or _wide_share(site, runs, block)
        kernel = templates.kernel(
            "int8/quantize", element=x.dtype, rotate=rotate, block=block, high_plane=high_plane,
            threads=share.most_threads, row_threads=share.row_threads if share.rows > 1 else 0, held=share.held,
            is_long=block == 0 and share.held * share.row_threads < runs,
            whole=x.shape[1] % RUN == 0 and arguments.is_source(x),
        )  # fmt: skip
        low, high, scales = self.allocate()
        ahead = site.device.multiprocessors * max(_RESIDENT_THREADS // share.row_threads, 1)
        self._launch = kernel.prepare(
            x=x, low=low, high=high, scales=scales.T[:rows], ahead=ahead, grid=ceil_div(rows, share.rows),
            block=share.rows * share.row_threads, leaves_room=True,
        )  # fmt: skip

    def allocate(self) -> tuple[torch.Tensor, Any, torch.Tensor]:
        """The low plane, the high one or None, and the scales as [blocks, rows and some padding]."""
        return self._new_plane(), self._new_plane() if self._has_high_plane else None, self._new_scales()

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, Any, torch.Tensor]:
        low, high, scales = self.allocate()
        self._launch(x=x, low=low, high=high, scales=scales)
        return low, high, scales


class Restorer:
    """Gives the first `depth` columns of such values times their scales, or else `factor`, and rotated back."""

    def __init__(
        self,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        block: int,
        rotate: bool,
        depth: int,
        dtype: torch.dtype,
        factor: float = 1.0,
    ) -> None:
        self._allocate = dispatch.site_of(values.device).allocator((len(values), depth), dtype)
        kernel = templates.kernel("int8/restore", input=values.dtype, output=dtype, rotate=rotate)
        self._launch = kernel.prepare(
            values=values,
            scales=scales,
            out=self._allocate(),
            block_size=block or max(values.shape[1], 1),
            factor=factor,
            grid=len(values),
        )

    def __call__(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        self._launch(values=values, scales=scales, out=(out := self._allocate()))
        return out
