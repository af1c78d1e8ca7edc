"""Plans the kernels that turn rows of floats into int8, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime import arguments, dispatch

BLOCKS = (32, 128)
ROTATION = 128

RUN = 16  # of one thread
_GROUP = ROTATION // RUN  # of lanes, which exchange values
_USUAL_THREADS, _MOST_THREADS, _MOST_RUNS_HELD = 256, 1024, 2
_NARROW_RUNS = 64  # rows with fewer share a block
_RESTORED_BY_BLOCK = 128 * RUN
_RESIDENT_THREADS = 1024  # about, on a multiprocessor


def padded_depth(depth: int, rotate: bool) -> int:
    return round_up(depth, ROTATION if rotate else RUN)


class _Share(NamedTuple):
    """What a block takes."""

    rows: int
    row_threads: int
    held: int  # runs, by each thread
    most_threads: int


def wide_share(site: dispatch.Site, runs: int, block: int) -> _Share:
    held = 1 if block else min(ceil_div(runs, _USUAL_THREADS), _MOST_RUNS_HELD)
    most = min(_MOST_THREADS, site.device.most_threads)
    return _Share(1, min(round_up(ceil_div(runs, held), site.target.wave_size), most), held, most)


def _narrow_share(site: dispatch.Site, runs: int) -> _Share | None:
    """With a block to each row, starting the blocks would take longer than the work, and waves would be half idle."""
    threads = round_up(runs, _GROUP)
    rows = site.target.wave_size // _GROUP * max(4 * _GROUP // threads, 1)  # whole waves, and at least three
    applies = runs < _NARROW_RUNS and rows * threads <= site.device.most_threads
    return _Share(rows, threads, 1, rows * threads) if applies else None


def quantized(
    plan: Plan, x: torch.Tensor, block: int, rotate: bool, high_plane: bool = False
) -> tuple[torch.Tensor, Any, torch.Tensor]:
    """The low plane, the high one or None, and the scales as [blocks, rows and some padding]. Block 0 is the row."""
    site, rows, depth = plan.site, len(x), padded_depth(x.shape[1], rotate)
    low, high = plan.empty((rows, depth), torch.int8), plan.empty((rows, depth), torch.int8) if high_plane else None
    # A block's scales lie together for all the rows, as the product loads them.
    scales = plan.empty((ceil_div(depth, block), round_up(rows, 4)) if block else (1, rows), torch.float32)

    runs = max(ceil_div(depth, RUN), 1)
    share = _narrow_share(site, runs) or wide_share(site, runs, block)
    kernel = templates.kernel(
        "int8/quantize", element=x.dtype, rotate=rotate, block=block, high_plane=high_plane,
        threads=share.most_threads, row_threads=share.row_threads if share.rows > 1 else 0, held=share.held,
        is_long=block == 0 and share.held * share.row_threads < runs,
        whole=x.shape[1] % RUN == 0 and arguments.is_source(x),
    )  # fmt: skip
    plan.launch(
        kernel, x=x, low=low, high=high, scales=scales.T[:rows],
        ahead=site.device.multiprocessors * max(_RESIDENT_THREADS // share.row_threads, 1),
        grid=ceil_div(rows, share.rows), block=share.rows * share.row_threads, leaves_room=True,
    )  # fmt: skip
    return low, high, scales


def restore(
    plan: Plan, out: torch.Tensor, values: torch.Tensor, rotate: bool, scales: Any = None, block: int = 0,
    factor: float = 1.0, deals: bool = False,
) -> torch.Tensor:  # fmt: skip
    """Fills `out` with the first columns of the values times `factor` and any scales, and rotated back."""
    kernel = templates.kernel("int8/restore", input=values.dtype, output=out.dtype, rotate=rotate, deals=deals)
    plan.launch(
        kernel, values=values, scales=scales, out=out.view(len(values), out.shape[-1]), factor=factor,
        block_size=block or max(values.shape[1], 1), grid=len(values) * ceil_div(out.shape[-1], _RESTORED_BY_BLOCK),
        leaves_room=deals,
    )  # fmt: skip
    return out
