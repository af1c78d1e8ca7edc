"""An int8 linear layer's gradient to its input."""

from __future__ import annotations

import math

import torch

from portakern import dispatch
from portakern.kernel import Kernel
from portakern.ops import plans, registry
from portakern.ops.int8 import quantizing
from portakern.targets import KIB, Target


def kernel(target: Target, element: torch.dtype, output: torch.dtype) -> Kernel:
    if target.asynchronous_products and element.itemsize == 2 and target.shared_limit >= 192 * KIB:
        rows, depth, waves, stages = 256, 64, 8, 3
    else:
        rows, depth, waves, stages = 64, 64 // element.itemsize, 4, 1 if target.prefetches_in_registers else 2
    shape = {"rows": rows, "cols": 128, "depth": depth, "wave_rows": waves, "stages": stages}
    return plans.kernel("int8/gradient", element=element, output=output, **shape)


def _run(
    upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, depth: int, block: int, rotated: bool
) -> torch.Tensor:
    site, rows, dtype = dispatch.site_of(upstream.device), math.prod(upstream.shape[:-1]), upstream.dtype
    # A rotated weight gives a rotated gradient, which stays in fp32 until it is rotated back.
    out = site.empty((rows, values.shape[1] if rotated else depth), dtype=torch.float32 if rotated else dtype)
    chosen = kernel(site.target, dtype, out.dtype)
    jobs = plans.ceil_div(rows, chosen.defines["ROWS"]) * plans.ceil_div(out.shape[1], chosen.defines["COLS"])
    sources = (plans.as_source(matrix) for matrix in (upstream.reshape(rows, len(values)), values))
    chosen(*sources, scales, out, block or max(values.shape[1], 1), jobs)
    if rotated:
        out = quantizing.restore(out, None, 0, True, depth, dtype)
    return out.view(*upstream.shape[:-1], depth)


op = registry.register(
    "int8_gradient(Tensor upstream, Tensor values, Tensor scales, SymInt depth, int block, bool rotated) -> Tensor",
    _run,
    lambda upstream, values, scales, depth, *_: upstream.new_empty((*upstream.shape[:-1], depth)),
)
