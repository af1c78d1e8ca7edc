"""Softmax and log-softmax along any dimension, and their gradients."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from portakern import arrays, dispatch, settings
from portakern.ops import checks, plans, registry
from portakern.ops.shortcuts import Shortcuts
from portakern.ops.softmax import mask_gradient, sweep

_LARGEST_SCALE = torch.finfo(torch.float32).max

_plans = plans.Plans()


def softmax(
    x: Any, dim: int = -1, dtype: Any = None, *, scale: float = 1.0, causal: bool = False, mask: Any = None
) -> Any:
    """`torch.softmax` of `x.to(dtype) * scale`. Hidden entries are 0, and so is a row with nothing visible.

    Args:
        causal: over the last two dimensions, aligned bottom-right: query i sees keys up to i + Tk - Tq.
        mask: broadcasts to x. A bool one shows where it is True. A float one is added, and hides where it is -inf.
    """
    if mask is None:
        if plan := _shortcuts.plan_for(x, (dim, dtype, scale, causal, False)):
            return plan(x, None)
    elif registry.is_direct(x, mask):
        return _run(x, dim, dtype, scale, causal, mask, False)
    if checks.has_arrays(x, mask):
        return arrays.call_with_tensors(softmax, x=x, dim=dim, dtype=dtype, scale=scale, causal=causal, mask=mask)
    _check(x, dim, dtype, scale, causal, mask)
    return _op(x, dim, dtype or _autocast_dtype(x), float(scale), bool(causal), mask, False)


def log_softmax(x: Any, dim: int = -1, dtype: Any = None) -> Any:
    """`torch.log_softmax`: x is cast to `dtype` first, and a row that is all -inf gives NaN."""
    if plan := _shortcuts.plan_for(x, (dim, dtype, 1.0, False, True)):
        return plan(x, None)
    if checks.has_arrays(x):
        return arrays.call_with_tensors(log_softmax, x=x, dim=dim, dtype=dtype)
    _check(x, dim, dtype, 1.0, False, None)
    return _op(x, dim, dtype or _autocast_dtype(x), 1.0, False, None, True)


def _autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """As for torch's own softmax."""
    return torch.float32 if x.is_cuda and registry.autocast_dtype(x) else None


def _check(x: torch.Tensor, dim: int, dtype: Any, scale: float, causal: bool, mask: torch.Tensor | None) -> None:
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


def _direct_plan(x: Any, options: tuple[Any, ...]) -> plans.Plan | None:
    """For a call with no mask, if it can skip torch's dispatcher."""
    dim, dtype, scale, causal, log = options
    return _plan_for(x, dim, dtype, scale, causal, None, log) if registry.is_direct(x) else None


_shortcuts = Shortcuts(_direct_plan)


def _run(x: torch.Tensor, dim: int, dtype: Any, scale: float, causal: bool, mask: Any, log: bool) -> Any:
    return _plan_for(x, dim, dtype, scale, causal, mask, log)(x, mask)


def _plan_for(x: torch.Tensor, dim: int, dtype: Any, scale: float, causal: bool, mask: Any, log: bool) -> plans.Plan:
    try:
        key = (settings.current(), plans.layout_of(x), dim, dtype, scale, causal, plans.layout_of(mask), log)
        plan = _plans.get(key)
    except TypeError:  # an option that cannot be hashed
        _check(x, dim, dtype, scale, causal, mask)
        raise
    return plan or _plans.add(key, _plan(x, dim, dtype, scale, causal, mask, log))


def _plan(x: torch.Tensor, dim: int, dtype: Any, scale: float, causal: bool, mask: Any, log: bool) -> plans.Plan:
    _check(x, dim, dtype, scale, causal, mask)
    allocate = dispatch.site_of(x.device).allocator(tuple(x.shape), dtype or x.dtype)
    if x.numel() == 0:
        return lambda x, mask: allocate()
    operands, config = (x, mask, allocate()), {"log": log, "scaled": bool(scale != 1)}
    launch = sweep.prepare("forward", operands, operator.index(dim), {"scale": scale}, config, causal=bool(causal))

    def plan(x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        y = allocate()
        launch(first=x, second=mask, out=y)
        return y

    return plan


def _run_backward(y: torch.Tensor, dy: torch.Tensor, *options: Any) -> Any:
    key = (settings.current(), plans.layout_of(y), plans.layout_of(dy), options)
    return (_plans.get(key) or _plans.add(key, _plan_backward(y, dy, *options)))(y, dy)


def _plan_backward(
    y: torch.Tensor, dy: torch.Tensor, dim: int, dtype: torch.dtype, scale: float, causal: bool, masked: bool, log: bool
) -> plans.Plan:
    empty, shape = dispatch.site_of(y.device).empty, tuple(y.shape)
    if y.numel() == 0:
        return lambda y, dy: empty(shape, dtype=dtype)
    operands = (y, dy, empty(shape, dtype=dtype))
    launch = sweep.prepare("backward", operands, dim, {"scale": scale}, {"log": log, "masked": masked}, causal=causal)

    def plan(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        dx = empty(shape, dtype=dtype)
        launch(first=y, second=dy, out=dx)
        return dx

    return plan


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.dim, _, ctx.scale, ctx.causal, mask, ctx.log = inputs
    ctx.dtype, ctx.mask = x.dtype, None if mask is None else (mask.shape, mask.dtype)
    ctx.save_for_backward(output)


def _differentiate(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    (y,) = ctx.saved_tensors

    def gradient(dtype: torch.dtype, scale: float) -> Any:
        return _backward_op(y, dy, ctx.dim, dtype, scale, ctx.causal, ctx.mask is not None, ctx.log)

    dx = gradient(ctx.dtype, ctx.scale) if ctx.needs_input_grad[0] else None
    dmask = None
    if ctx.mask is not None and ctx.needs_input_grad[5]:
        shape, dtype = ctx.mask
        is_whole = math.prod(shape) == y.numel() and y.numel() > 0
        dmask = gradient(dtype, 1.0).view(shape) if is_whole else mask_gradient.op(y, dy, ctx.dim, shape, dtype)
    return dx, None, None, None, None, dmask, None


_op = registry.register(
    "softmax(Tensor x, int dim, ScalarType? dtype, float scale, bool causal, Tensor? mask, bool log) -> Tensor",
    _run,
    lambda x, dim, dtype, *_: x.new_empty(x.shape, dtype=dtype),
    _save,
    _differentiate,
)
_backward_op = registry.register(
    "softmax_backward(Tensor y, Tensor dy, int dim, ScalarType dtype, float scale, bool causal, bool masked, bool log)"
    " -> Tensor",
    _run_backward,
    lambda y, dy, dim, dtype, *_: y.new_empty(y.shape, dtype=dtype),
)
