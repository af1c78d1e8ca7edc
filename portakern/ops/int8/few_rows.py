"""A linear layer for a few rows in one launch, quantising included."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8.product import Form
from portakern.ops.int8.quantizing import RUN
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from, round_up
from portakern.runtime import arguments, dispatch
from portakern.weights import Int8Weight

# Every block prepares all the rows for itself, which past these takes longer than a launch of its own would.
_MOST_ROWS, _MOST_ELEMENTS = 8, 16384
_SCRATCH_BYTES = 256
_THREADS = 512
_VECTORS_AHEAD = 8  # of weights, in each lane
_MOST_RUNS_HELD = 2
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
    fits = layer.shared_bytes <= site.target.shared_limit - _SCRATCH_BYTES
    return fits and layer.rows <= most_rows and 0 < layer.rows * layer.depth <= _MOST_ELEMENTS * (1 + (layer.rows == 1))


def multiply(
    plan: Plan, layer: Layer, x: torch.Tensor, weight: Int8Weight, bias: Any, shape: tuple[int, ...]
) -> torch.Tensor:
    """For a matrix x, and values that are whole vectors. The result has that shape."""
    device, target, form = plan.site.device, plan.site.target, layer.form
    threads, runs, N = min(_THREADS, device.most_threads), layer.depth // RUN, len(weight.values)
    needed = ceil_div(runs * layer.rows, threads) if layer.quantizes and not form.a_block else 1
    lines = 1 if layer.rows * layer.planes <= _MOST_READS else 2  # two share each read of shared memory
    kernel = templates.kernel(
        "int8/few_rows", element=x.dtype, bias=x.dtype if bias is None else bias.dtype, rotate=weight.rotated,
        whole=x.shape[1] % RUN == 0 and arguments.is_source(x), quantizes=layer.quantizes, block=form.a_block,
        weight_block=form.b_block, high_plane=form.high_plane, rows=layer.rows, held=min(needed, _MOST_RUNS_HELD),
        is_long=needed > _MOST_RUNS_HELD, threads=threads, lines=lines,
        ahead=min(_VECTORS_AHEAD // lines, power_of_two_from(ceil_div(runs, target.wave_size))),
    )  # fmt: skip
    block_lines, out = round_up(max(ceil_div(N, device.multiprocessors), 1), lines), plan.empty(shape, x.dtype)
    plan.launch(
        kernel, x=x, values=weight.values, scales=weight.scales, bias=bias, out=out.view(len(x), N),
        block_lines=block_lines, grid=ceil_div(N, block_lines), shared_bytes=layer.shared_bytes,
    )  # fmt: skip
    return out
