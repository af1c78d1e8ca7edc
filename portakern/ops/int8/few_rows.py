"""A linear layer for a few rows in one launch, quantising included."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern import arguments, dispatch
from portakern.ops import templates
from portakern.ops.int8.product import Form
from portakern.ops.int8.quantizing import RUN
from portakern.ops.op import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.targets import KIB, Target

# Every block prepares all the rows for itself, which past these takes longer than a launch of its own would.
_MOST_ROWS, _MOST_ELEMENTS = 8, 32768
_MOST_SHARED_BYTES = 96 * KIB  # so that the next layer's block can start beside this one's
_SCRATCH_BYTES = 256
_THREADS, _RESIDENT = 512, 2  # each block has half the registers, for the same reason
_VECTORS_AHEAD = 8  # of weights, in each lane
_MOST_RUNS_HELD = 4
_FIRST = False
_MOST_READS = 2  # of shared memory, for each vector of weights


class Layer(NamedTuple):
    rows: int  # a power of two
    depth: int  # as the weights are stored
    form: Form
    quantizes: bool

    @property
    def planes(self) -> int:
        """Bytes for each element of x."""
        return 1 + self.form.high_plane if self.quantizes else 4

    @property
    def shared_bytes(self) -> int:
        scales = ceil_div(self.depth, self.form.a_block) if self.form.a_block else 1
        return self.rows * (self.planes * self.depth + 4 * scales)


def suits(layer: Layer, site: dispatch.Site) -> bool:
    most_rows = min(_MOST_ROWS, site.device.most_threads // site.target.wave_size)
    fits = layer.shared_bytes <= min(site.target.shared_limit - _SCRATCH_BYTES, _MOST_SHARED_BYTES)
    return fits and layer.rows <= most_rows and 0 < layer.rows * layer.depth <= _MOST_ELEMENTS


def kernel(
    target: Target, layer: Layer, element: torch.dtype, bias: torch.dtype, rotate: bool, whole: bool = True,
    most_threads: int = _THREADS,
) -> templates.Instance:  # fmt: skip
    threads, runs, form = min(_THREADS, most_threads), layer.depth // RUN, layer.form
    needed = ceil_div(runs * layer.rows, threads) if layer.quantizes and not form.a_block else 1
    lines = 1 if layer.rows * layer.planes <= _MOST_READS else 2  # two share each read of shared memory
    return templates.kernel(
        "int8/few_rows", element=element, bias=bias, rotate=rotate, whole=whole, quantizes=layer.quantizes,
        block=form.a_block, weight_block=form.b_block, high_plane=form.high_plane, rows=layer.rows, weights_first=_FIRST,
        held=min(needed, _MOST_RUNS_HELD), is_long=needed > _MOST_RUNS_HELD, threads=threads,
        resident=_RESIDENT if layer.rows * needed == 1 and not form.b_block else 1, lines=lines,
        ahead=min(_VECTORS_AHEAD // lines, power_of_two_from(ceil_div(runs, target.wave_size))),
    )  # fmt: skip


def plan(
    layer: Layer, x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, rotated: bool,
    shape: tuple[int, ...],
) -> Plan:  # fmt: skip
    """For a matrix x, and values that are whole vectors. The result has that shape."""
    site = dispatch.site_of(x.device)
    whole = x.shape[1] % RUN == 0 and arguments.is_source(x)
    bias_dtype = x.dtype if bias is None else bias.dtype
    chosen = kernel(site.target, layer, x.dtype, bias_dtype, rotated, whole, site.device.most_threads)
    blocks = site.device.multiprocessors * (1 if site.target.persistent_blocks else chosen.config["resident"])
    block_lines = round_up(max(ceil_div(len(values), blocks), 1), chosen.config["lines"])
    allocate = site.allocator(shape, x.dtype)
    launch = chosen.prepare(
        x=x, values=values, scales=scales, bias=bias, out=allocate().view(len(x), len(values)), block_lines=block_lines,
        grid=ceil_div(len(values), block_lines), shared_bytes=layer.shared_bytes,
    )  # fmt: skip

    def run(x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        launch(x=x, values=values, scales=scales, bias=bias, out=(out := allocate()))
        return out

    return run
