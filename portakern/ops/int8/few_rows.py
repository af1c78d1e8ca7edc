"""A linear layer for a few rows in one launch, quantising included."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8.product import Form
from portakern.ops.int8.quantizing import RUN
from portakern.ops.int8.stored import Stored, grouping, slots
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.runtime import arguments, tuning
from portakern.runtime.dispatch import Site
from portakern.weights import are_few

# Every block prepares all the rows for itself, which past these takes longer than a launch of its own would.
_MOST_ROWS, _MOST_ELEMENTS, _LONGEST_ROW = 8, 16384, 32768
_MOST_FLOAT_PRODUCTS = 2**25  # with a packed weight; past it, arithmetic costs more than a second launch
_SCRATCH_BYTES = 256
_THREADS = 512
_LOADS_AHEAD = 8  # of weights, in each lane
_MOST_LINES = 1024  # of a block, so that groups of unequal size still share the device evenly
_MOST_RUNS_HELD = 2
_MOST_READS = 2  # of shared memory, for each vector of weights
_MOST_SUMS = 16  # in a lane


class Share(NamedTuple):
    """How a block holds x."""

    rows: int
    planes: int  # bytes for each element
    shared_bytes: int


def share(site: Site, M: int, weight: Stored, form: Form, quantizes: bool) -> Share | None:
    """None where a product on the matrix unit is quicker."""
    K, groups, planes = weight.depth, len(weight.values), 1 + form.high_plane if quantizes else 4
    row_bytes = planes * K + 4 * (ceil_div(K, form.a_block) if form.a_block else 1)

    def suits(rows: int) -> bool:
        is_few = rows <= min(_MOST_ROWS, site.device.most_threads // site.target.wave_size)
        is_quick = 0 < rows * K <= (_MOST_ELEMENTS if rows > 1 else _LONGEST_ROW)
        is_quick &= quantizes or rows * K * weight.lines <= _MOST_FLOAT_PRODUCTS * (1 if weight.is_packed else 4)
        return is_few and is_quick and rows * row_bytes + _SCRATCH_BYTES <= site.target.shared_limit

    # With groups a block takes some of the rows: twice as many as a group has on average, if there is room.
    rows = power_of_two_from(M if groups == 1 else max(2 * M // max(groups, 1), 1))
    while groups > 1 and rows > 1 and not suits(rows):
        rows //= 2
    return Share(rows, planes, rows * row_bytes) if M * groups and are_few(M, groups) and suits(rows) else None


def multiply(
    plan: Plan, out: torch.Tensor, x: torch.Tensor, weight: Stored, bias: Any, offsets: Any, share: Share, form: Form
) -> None:
    device, wave_size, M, N, K = plan.site.device, plan.site.target.wave_size, len(x), weight.lines, weight.depth
    threads, runs, quantizes = min(_THREADS, device.most_threads), K // RUN, share.planes < 4
    block_lines = max(min(ceil_div(N * min(len(weight.values), M), device.multiprocessors), _MOST_LINES), 1)

    # A wave takes several lines to share its reads of x among them, or because one is too short to fill its loads.
    runs_in_load = 1 + weight.is_packed
    loads = _LOADS_AHEAD // (2 if weight.is_packed and weight.bits > 4 else 1)
    ahead = min(power_of_two_from(ceil_div(runs, runs_in_load * wave_size)), loads)
    wanted = power_of_two_from(ceil_div(block_lines * wave_size, threads))
    lines = min(wanted, max(loads // ahead, 1 + (weight.is_packed or share.rows * share.planes > _MOST_READS)))
    lines = min(lines, max(_MOST_SUMS // runs_in_load // share.rows, 1))
    needed = ceil_div(runs * share.rows, threads) if quantizes and not form.a_block else 1
    kernel = templates.kernel(
        "int8/few_rows", element=x.dtype, weights=weight.type, bias=x.dtype if bias is None else bias.dtype,
        rotate=weight.rotated, whole=x.shape[1] % RUN == 0 and arguments.is_source(x), quantizes=quantizes,
        block=form.a_block, high_plane=form.high_plane, rows=share.rows, held=min(needed, _MOST_RUNS_HELD),
        is_long=needed > _MOST_RUNS_HELD, threads=threads, lines=lines, ahead=min(ahead, max(loads // lines, 1)),
        **grouping(offsets),
    )  # fmt: skip
    tuning.explain(lambda: f"int8, M={M} N={N} K={K}: one launch, as {share.rows} rows are quick to prepare.")
    block_lines = round_up(block_lines, lines)
    plan.launch(
        kernel, x=x, values=weight.values, scales=weight.scales, bias=bias, offsets=offsets, out=out,
        block_lines=block_lines, grid=slots(M, share.rows, offsets) * ceil_div(N, block_lines),
        shared_bytes=share.shared_bytes,
    )  # fmt: skip
