"""Floats times int8 weights: a layer whose activations stay floats, and any layer's gradient to its input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from portakern import dispatch
from portakern.ops import templates
from portakern.ops.int8 import quantizing
from portakern.ops.op import Op, Plan
from portakern.ops.operands import as_source
from portakern.ops.shared_memory import tile, total_bytes
from portakern.ops.sizes import ceil_div
from portakern.targets import KIB, Target

_COLS, _TALL_ROWS, _LOW_ROWS = 128, 256, 64
_FP16_HEADROOM = 16.0  # a rotation can make an element sqrt(128) times as large


def kernel(
    target: Target, element: torch.dtype, output: torch.dtype, transposed: bool = True, is_tall: bool = True,
    bias: torch.dtype = torch.float32,
) -> templates.Instance:  # fmt: skip
    if target.asynchronous_products and element.itemsize == 2 and target.shared_limit >= 192 * KIB:
        rows, depth, waves, stages = (_TALL_ROWS, 64, 8, 3) if is_tall else (_LOW_ROWS, 128, 4, 4)
    else:
        rows, depth, waves, stages = _LOW_ROWS, 64 // element.itemsize, 4, 1 if target.prefetches_in_registers else 2
    sides = (depth, _COLS) if transposed else (_COLS if is_tall else _COLS // 4, max(depth, 32))
    parts = {
        "left_ring": tile(element, rows, sides[not transposed]).ring(stages),
        "weight_ring": tile(torch.int8, *sides).ring(stages),
        "buffers": tile(element, *sides).array(2),
    }
    return templates.kernel(
        "int8/float_matmul", output=output, bias=bias, transposed=transposed, **parts, rows=rows,
        cols=sides[transposed], wave_rows=waves, shared_bytes=total_bytes(parts.values(), waves, target),
    )  # fmt: skip


def _prepare(
    chosen: templates.Instance, x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, bias: Any, block: int,
    shape: tuple[int, int], factor: float = 1.0,
) -> Callable[..., torch.Tensor]:  # fmt: skip
    allocate = dispatch.site_of(x.device).allocator(shape, chosen.config["output"])
    launch = chosen.prepare(
        x=as_source(x), values=as_source(values), scales=scales, block_size=block or max(values.shape[1], 1), bias=bias,
        out=allocate(), factor=factor,
        jobs=ceil_div(shape[0], chosen.config["rows"]) * ceil_div(shape[1], chosen.config["cols"]),
    )  # fmt: skip

    def multiply(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, bias: Any) -> torch.Tensor:
        launch(x=as_source(x), values=as_source(values), scales=scales, bias=bias, out=(out := allocate()))
        return out

    return multiply


def plan_layer(
    x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, block: int, rotated: bool,
    result_shape: tuple[int, ...],
) -> Plan:  # fmt: skip
    """For a matrix x. Against a rotated weight it is rotated too, and rounded to its own dtype again."""
    site, shape = dispatch.site_of(x.device), (len(x), len(values))
    headroom = _FP16_HEADROOM if rotated and x.dtype == torch.float16 else 1.0
    rotate = quantizing.Restorer(x, None, 0, True, values.shape[1], x.dtype, 1 / headroom) if rotated else None
    is_tall = ceil_div(shape[0], _TALL_ROWS) * ceil_div(shape[1], _COLS) >= site.device.multiprocessors // 2
    is_tall &= shape[0] > _LOW_ROWS
    chosen = kernel(site.target, x.dtype, x.dtype, False, is_tall, torch.float32 if bias is None else bias.dtype)
    example = site.empty((shape[0], values.shape[1]), dtype=x.dtype) if rotate else x
    multiply = _prepare(chosen, example, values, scales, bias, block, shape, headroom)

    def plan(x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return multiply(rotate(x, None) if rotate else x, values, scales, bias).view(result_shape)

    return plan


def _plan_gradient(
    upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, depth: int, block: int, rotated: bool
) -> Plan:
    site, rows, dtype = dispatch.site_of(upstream.device), math.prod(upstream.shape[:-1]), upstream.dtype
    # A rotated weight gives a rotated gradient, which stays in fp32 until it is rotated back.
    shape, written = ((rows, values.shape[1]), torch.float32) if rotated else ((rows, depth), dtype)
    chosen = kernel(site.target, dtype, written)
    multiply = _prepare(chosen, upstream.reshape(rows, len(values)), values, scales, None, block, shape)
    rotate_back = (
        quantizing.Restorer(site.empty(shape, dtype=written), None, 0, True, depth, dtype) if rotated else None
    )

    def plan(upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        out = multiply(upstream.reshape(rows, len(values)), values, scales, None)
        return (rotate_back(out, None) if rotate_back else out).view(*upstream.shape[:-1], depth)

    return plan


gradient = Op(
    "int8_gradient(Tensor upstream, Tensor values, Tensor scales, SymInt depth, int block, bool rotated) -> Tensor",
    _plan_gradient,
    lambda upstream, values, scales, depth, *_: upstream.new_empty((*upstream.shape[:-1], depth)),
)
