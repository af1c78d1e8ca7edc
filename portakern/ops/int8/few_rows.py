"""A linear layer for a few rows in one launch, quantising included."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8.product import Form
from portakern.ops.int8.quantizing import RUN
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.runtime import arguments, tuning
from portakern.runtime.dispatch import Site
from portakern.weights import Int8Weight

# Every block prepares all the rows for itself, which past these takes longer than a launch of its own would.
_MOST_ROWS, _MOST_ELEMENTS, _LONGEST_ROW = 8, 16384, 32768
_SCRATCH_BYTES = 256
_THREADS = 512
_VECTORS_AHEAD = 8  # of weights, in each lane
_MOST_RUNS_HELD = 2
_MOST_READS = 2  # of shared memory, for each vector of weights
_MOST_SUMS = 16  # in a lane


class Share(NamedTuple):
    """How a block holds x."""

    rows: int
    planes: int  # bytes for each element
    shared_bytes: int


def share(site: Site, M: int, K: int, form: Form, quantizes: bool) -> Share | None:
    """None where a product on the matrix unit is quicker."""
    rows, planes = power_of_two_from(M), 1 + form.high_plane if quantizes else 4
    shared_bytes = rows * (planes * K + 4 * (ceil_div(K, form.a_block) if form.a_block else 1))
    is_few = M > 0 and rows <= min(_MOST_ROWS, site.device.most_threads // site.target.wave_size)
    is_quick = 0 < rows * K <= (_MOST_ELEMENTS if rows > 1 else _LONGEST_ROW)
    fits = shared_bytes + _SCRATCH_BYTES <= site.target.shared_limit
    return Share(rows, planes, shared_bytes) if is_few and is_quick and fits else None


def multiply(
    plan: Plan, share: Share, form: Form, x: torch.Tensor, weight: Int8Weight, bias: Any, shape: tuple[int, ...]
) -> torch.Tensor:
    """For a matrix x, and values that are whole vectors. The result has that shape."""
    device, wave_size, (N, K) = plan.site.device, plan.site.target.wave_size, weight.values.shape
    threads, runs, quantizes = min(_THREADS, device.most_threads), K // RUN, share.planes < 4
    block_lines = max(ceil_div(N, device.multiprocessors), 1)

    # A wave takes several lines to share its reads of x among them, or because one is too short to fill its loads.
    ahead = min(power_of_two_from(ceil_div(runs, wave_size)), _VECTORS_AHEAD)
    wanted = power_of_two_from(ceil_div(block_lines * wave_size, threads))
    lines = min(wanted, max(_VECTORS_AHEAD // ahead, 1 + (share.rows * share.planes > _MOST_READS)))
    lines = min(lines, _MOST_SUMS // share.rows)
    needed = ceil_div(runs * share.rows, threads) if quantizes and not form.a_block else 1
    kernel = templates.kernel(
        "int8/few_rows", element=x.dtype, bias=x.dtype if bias is None else bias.dtype, rotate=weight.rotated,
        whole=x.shape[1] % RUN == 0 and arguments.is_source(x), quantizes=quantizes, block=form.a_block,
        weight_block=form.b_block, high_plane=form.high_plane, rows=share.rows, held=min(needed, _MOST_RUNS_HELD),
        is_long=needed > _MOST_RUNS_HELD, threads=threads, lines=lines, ahead=min(ahead, _VECTORS_AHEAD // lines),
    )  # fmt: skip
    tuning.explain(lambda: f"int8, M={len(x)} N={N} K={K}: one launch, as {share.rows} rows are quick to prepare.")
    block_lines, out = round_up(block_lines, lines), plan.empty(shape, x.dtype)
    plan.launch(
        kernel, x=x, values=weight.values, scales=weight.scales, bias=bias, out=out.view(len(x), N),
        block_lines=block_lines, grid=ceil_div(N, block_lines), shared_bytes=share.shared_bytes,
    )  # fmt: skip
    return out
