"""Multiplies a gradient that the forward pass made by the upstream one, which only the backward pass knows."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import templates
from portakern.ops.op import Op
from portakern.ops.operands import contiguous
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.ops.softmax.linear.chunk import Chunk
from portakern.runtime import arguments

_THREADS, _BLOCKS_IN_MULTIPROCESSOR, _WIDTH = 256, 8, 8


def launch(plan: Plan, out: Any, parts: Any, scales: Any, chunk: Chunk | None = None, order: Any = None) -> None:
    """As kernels/linear_loss/scale.h says."""
    site, rows = plan.site, parts.shape[1]
    if out.numel():
        has_vectors = out.shape[1] % _WIDTH == 0 and arguments.is_source(parts) and arguments.is_source(out)
        blocks = ceil_div(rows * site.target.wave_size, _THREADS)
        plan.launch(
            templates.kernel("linear_loss/scale", input=parts.dtype, output=out.dtype),
            **(chunk or Chunk(None, 0, rows)).fields(), order=order, parts=parts, scales=scales, out=out,
            has_vectors=has_vectors, grid=min(blocks, _BLOCKS_IN_MULTIPROCESSOR * site.device.multiprocessors),
        )  # fmt: skip


def scaled(plan: Plan, gradient: Any, upstream: Any, dtype: torch.dtype) -> torch.Tensor:
    """`upstream` is one value, or one for each row."""
    out = plan.empty(gradient.shape, dtype)
    launch(plan, _rows(out), _rows(contiguous(plan, gradient))[None], upstream.expand(len(out)))
    return out


def _scale(plan: Plan, gradient: Any, upstream: Any) -> None:
    launch(plan, _rows(gradient), _rows(gradient)[None], upstream.expand(len(gradient)))


def _rows(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.dim() == 2 else gradient[:, None]


op = Op(
    "scaled_gradient(Tensor gradient, Tensor upstream, ScalarType dtype) -> Tensor",
    scaled,
    lambda gradient, upstream, dtype: gradient.new_empty(gradient.shape, dtype=dtype),
)
in_place_op = Op("scale_gradient(Tensor(a!) gradient, Tensor upstream) -> ()", _scale, lambda *_: None)
