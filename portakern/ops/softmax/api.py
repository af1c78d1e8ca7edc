"""Softmax and log-softmax along any dimension, and their gradients."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.softmax import mask_gradient, sweep
from portakern.runtime import arrays

_LARGEST_SCALE = torch.finfo(torch.float32).max


def softmax(
    x: Any, dim: int = -1, dtype: Any = None, *, scale: float = 1.0, causal: bool = False, mask: Any = None
) -> Any:
    """`torch.softmax` of `x.to(dtype) * scale`. Hidden entries are 0, and so is a row with nothing visible.

    Args:
        causal: over the last two dimensions, aligned bottom-right: query i sees keys up to i + Tk - Tq.
        mask: broadcasts to x. A bool one shows where it is True. A float one is added, and hides where it is -inf.
    """
    if (type(x) is not torch.Tensor or mask is not None) and checks.has_arrays(x, mask):
        return arrays.call_with_tensors(softmax, x=x, dim=dim, dtype=dtype, scale=scale, causal=causal, mask=mask)
    return _op.call(x, dim, dtype, scale, causal, mask, False)


def log_softmax(x: Any, dim: int = -1, dtype: Any = None) -> Any:
    """`torch.log_softmax`: x is cast to `dtype` first, and a row that is all -inf gives NaN."""
    if checks.has_arrays(x):
        return arrays.call_with_tensors(log_softmax, x=x, dim=dim, dtype=dtype)
    return _op.call(x, dim, dtype, 1.0, False, None, True)


def _autocast(x: Any, dim: int, dtype: Any, *rest: Any) -> tuple[Any, ...]:
    """As for torch's own softmax."""
    return x, dim, torch.float32 if dtype is None and autocast.dtype_for(x) and x.is_cuda else dtype, *rest


def _check(x: torch.Tensor, dim: int, dtype: Any, scale: float, causal: bool, mask: Any, log: bool) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.dtype("dtype", dtype, checks.FLOATS)
    if not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {list(x.shape)}, got {dim}")
    checks.length("x's size along dim", x.shape[dim] if x.dim() else 1)
    checks.number("scale", scale, -_LARGEST_SCALE, _LARGEST_SCALE)
    if isinstance(causal, torch.Tensor) or causal not in (False, True):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if causal and x.dim() < 2:
        raise ValueError(f"x must have shape [..., Tq, Tk] to be causal, got {list(x.shape)}")
    if mask is not None:
        checks.tensor("mask", mask, (torch.bool, *checks.FLOATS))
        checks.broadcasts("mask", mask, x.shape, "x's shape")
        checks.same_device(x=x, mask=mask)


def forward(plan: Plan, x: Any, dim: int, dtype: Any, scale: float, causal: bool, mask: Any, log: bool) -> torch.Tensor:
    y, config = plan.empty(x.shape, dtype or x.dtype), {"log": log, "scaled": bool(scale != 1)}
    if y.numel():
        sweep.launch(plan, "forward", (x, mask, y), operator.index(dim), {"scale": scale}, config, causal=bool(causal))
    return y


def backward(
    plan: Plan, y: Any, dy: Any, dim: int, dtype: torch.dtype, scale: float, causal: bool, masked: bool, log: bool
) -> torch.Tensor:
    dx, config = plan.empty(y.shape, dtype), {"log": log, "masked": masked}
    if dx.numel():
        sweep.launch(plan, "backward", (y, dy, dx), operator.index(dim), {"scale": scale}, config, causal=bool(causal))
    return dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.dim, _, ctx.scale, ctx.causal, mask, ctx.log = inputs
    ctx.dtype, ctx.mask = x.dtype, None if mask is None else (mask.shape, mask.dtype)
    ctx.save_for_backward(output)


def _differentiate(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    (y,) = ctx.saved_tensors

    def gradient(dtype: torch.dtype, scale: float) -> Any:
        return _backward_op.call(y, dy, ctx.dim, dtype, scale, ctx.causal, ctx.mask is not None, ctx.log)

    dx = gradient(ctx.dtype, ctx.scale) if ctx.needs_input_grad[0] else None
    dmask = None
    if ctx.mask is not None and ctx.needs_input_grad[5]:
        shape, dtype = ctx.mask
        is_whole = math.prod(shape) == y.numel() and y.numel() > 0
        dmask = gradient(dtype, 1.0).view(shape) if is_whole else mask_gradient.op.call(y, dy, ctx.dim, shape, dtype)
    return dx, None, None, None, None, dmask, None


_op = Op(
    "softmax(Tensor x, int dim, ScalarType? dtype, float scale, bool causal, Tensor? mask, bool log) -> Tensor",
    forward,
    lambda x, dim, dtype, *_: x.new_empty(x.shape, dtype=dtype),
    check=_check,
    autocast=_autocast,
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    "softmax_backward(Tensor y, Tensor dy, int dim, ScalarType dtype, float scale, bool causal, bool masked, bool log)"
    " -> Tensor",
    backward,
    lambda y, dy, dim, dtype, *_: y.new_empty(y.shape, dtype=dtype),
)
