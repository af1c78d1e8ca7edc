"""Floats times int8 weights: a layer whose activations stay floats, and any layer's gradient to its input."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern.ops import templates
from portakern.ops.int8 import quantizing
from portakern.ops.op import Op
from portakern.ops.operands import as_source, reshaped
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import tile, total_bytes
from portakern.ops.sizes import ceil_div
from portakern.runtime.targets import KIB
from portakern.weights import Int8Weight

_COLS, _NARROW_COLS, _TALL_ROWS, _LOW_ROWS = 128, 32, 256, 64
_FP16_HEADROOM = 16.0  # a rotation can make an element sqrt(128) times as large


def _launch(
    plan: Plan, out: torch.Tensor, x: torch.Tensor, weight: Int8Weight, transposed: bool, bias: Any = None,
    factor: float = 1.0,
) -> None:  # fmt: skip
    target, element, (M, N) = plan.site.target, x.dtype, out.shape
    tall_jobs = ceil_div(M, _TALL_ROWS) * ceil_div(N, _COLS)
    is_tall = transposed or (M > _LOW_ROWS and tall_jobs >= plan.site.device.multiprocessors // 2)
    if target.asynchronous_products and element.itemsize == 2 and target.shared_limit >= 192 * KIB:
        rows, depth, waves, stages = (_TALL_ROWS, 64, 8, 3) if is_tall else (_LOW_ROWS, 128, 4, 4)
    else:
        rows, depth, waves, stages = _LOW_ROWS, 64 // element.itemsize, 4, 1 if target.prefetches_in_registers else 2
    cols, depth = _COLS if is_tall else _NARROW_COLS, depth if transposed else max(depth, 32)
    sides = (depth, cols) if transposed else (cols, depth)
    parts = {
        "left_ring": tile(element, rows, depth).ring(stages),
        "weight_ring": tile(torch.int8, *sides).ring(stages),
        "buffers": tile(element, *sides).array(2),
    }
    kernel = templates.kernel(
        "int8/float_matmul", output=out.dtype, bias=torch.float32 if bias is None else bias.dtype, **parts,
        transposed=transposed, wave_rows=waves, shared_bytes=total_bytes(parts.values(), waves, target),
    )  # fmt: skip
    plan.launch(
        kernel, x=as_source(plan, x), values=as_source(plan, weight.values), scales=weight.scales,
        block_size=weight.block or max(weight.values.shape[1], 1), bias=bias, out=out, factor=factor,
        jobs=ceil_div(M, rows) * ceil_div(N, cols),
    )  # fmt: skip


def multiply(plan: Plan, x: torch.Tensor, weight: Int8Weight, bias: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """For a matrix x. Against a rotated weight it is rotated too, and rounded to its own dtype again."""
    (N, depth), headroom = weight.values.shape, _FP16_HEADROOM if weight.rotated and x.dtype == torch.float16 else 1.0
    if weight.rotated:
        x = quantizing.restore(plan, plan.empty((len(x), depth), x.dtype), x, True, factor=1 / headroom)
    out = plan.empty(shape, x.dtype)
    _launch(plan, out.view(len(x), N), x, weight, False, bias, headroom)
    return out


def _plan_gradient(plan: Plan, upstream: Any, values: Any, scales: Any, depth: int, block: int, rotated: bool) -> Any:
    rows, out = math.prod(upstream.shape[:-1]), plan.empty((*upstream.shape[:-1], depth), upstream.dtype)
    # A rotated weight gives a rotated gradient, which stays in fp32 until it is rotated back.
    written = plan.empty((rows, values.shape[1]), torch.float32) if rotated else out.view(rows, depth)
    weight = Int8Weight(values, scales, depth, block or None, rotated)
    _launch(plan, written, reshaped(plan, upstream, (rows, len(values))), weight, True)
    return quantizing.restore(plan, out, written, True) if rotated else out


gradient = Op(
    "int8_gradient(Tensor upstream, Tensor values, Tensor scales, SymInt depth, int block, bool rotated) -> Tensor",
    _plan_gradient,
    lambda upstream, values, scales, depth, *_: upstream.new_empty((*upstream.shape[:-1], depth)),
)
