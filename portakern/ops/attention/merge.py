"""Merges attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from
from portakern.runtime import arguments, arrays

_THREADS = 128
_SPLITS_AT_ONCE = 16
_MANY_ROWS, _MANY_ELEMENTS = 4096, 2**15


def merge_attention(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    """Attention over all the parts' keys, from each part's own.

    Args:
        outs: each part's output, [B, T, H, D] or packed [total, H, D].
        lses: each part's fp32 log-sum-exp, [B, H, T] or packed [H, total].

    Returns:
        The output and its log-sum-exp.
    """
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(f"outs and lses must be sequences of one length, at least 1, got {len(outs)} and {len(lses)}")
    if checks.has_arrays(*outs, *lses):
        return arrays.call_with_tensors(merge_attention, outs=list(outs), lses=list(lses))
    _check(outs, lses)
    stacked = [parts if isinstance(parts, torch.Tensor) else torch.stack(list(parts)) for parts in (outs, lses)]
    return _op.call(*stacked)


def lse_shape_of(out: torch.Tensor) -> tuple[int, ...]:
    """For attention's output, or its queries."""
    shape = out.shape
    return (*shape[:-3], shape[-2], shape[-3])


def merge_splits(plan: Plan, parts: Sequence[Any], whole: Sequence[Any]) -> None:
    """Few rows come in many parts. With one element to a thread, even one token then keeps loads in flight."""
    count = len(parts[0])
    if count <= _SPLITS_AT_ONCE and whole[0].numel() >= _MANY_ELEMENTS:
        _merge(plan, parts, whole, 2 if count == 2 else 8, _width(parts[0], whole[0]))
    else:
        rounds = ceil_div(count, _SPLITS_AT_ONCE)
        _merge(plan, parts, whole, _SPLITS_AT_ONCE, width=1, groups=1 if rounds == 1 else 4 if rounds <= 4 else 16)


def _merge(plan: Plan, parts: Sequence[Any], whole: Sequence[Any], at_once: int, width: int, groups: int = 1) -> None:
    """Each is an output [B, H, T, D], an lse [B, H, T] and its residual or None. `parts` has a dimension before."""
    rows, runs = whole[1].numel(), whole[0].shape[-1] // width
    # A few rows are spread over as many threads as they can use; many rows give each thread two runs.
    lanes = max(power_of_two_from(runs if rows < _MANY_ROWS else runs // 2), at_once)
    outs, lses, residuals = (None if values is None else values.movedim(0, 3) for values in parts)
    kernel = templates.kernel(
        "attention/merge", input=parts[0].dtype, output=whole[0].dtype, residuals=residuals is not None,
        at_once=at_once, width=width, groups=groups,
    )  # fmt: skip
    plan.launch(
        kernel, outs=outs, lses=lses, residuals=residuals, out=whole[0], lse=whole[1], residual=whole[2],
        log2_lanes=lanes.bit_length() - 1, grid=ceil_div(rows * lanes, _THREADS if groups == 1 else at_once),
    )  # fmt: skip


def _width(*tensors: torch.Tensor) -> int:
    return arguments.VECTOR_BYTES // tensors[0].itemsize if all(map(arguments.is_source, tensors)) else 1


def _check(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> None:
    first = outs[0]
    checks.tensor("outs[0]", first, checks.FLOATS)
    if first.dim() not in (3, 4):
        raise ValueError(f"outs[0] must have shape [B, T, H, D] or [total, H, D], got {list(first.shape)}")
    wanted = (("outs", outs, first.dtype, first.shape), ("lses", lses, torch.float32, lse_shape_of(first)))
    for kind, parts, dtype, shape in wanted:
        for n, part in enumerate(parts):
            checks.tensor(f"{kind}[{n}]", part, (dtype,))
            if part.shape != shape:
                raise ValueError(f"{kind}[{n}] must have shape {list(shape)}, got {list(part.shape)}")
            if part.device != first.device:
                raise ValueError(f"{kind}[{n}] must be on {first.device} as outs[0] is, got {part.device}")
    checks.length("the number of rows to merge", math.prod(first.shape[:-1]))
    checks.length("outs[0]'s D", first.shape[-1])


def _rows(out: torch.Tensor, lse: torch.Tensor, packed: bool) -> list[torch.Tensor]:
    """As [..., B, H, T, D] and [..., B, H, T]."""
    return [(out.unsqueeze(-4) if packed else out).transpose(-2, -3), lse.unsqueeze(-3) if packed else lse]


def _plan(plan: Plan, outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    results, packed = (plan.empty(outs.shape[1:], outs.dtype), plan.empty(lses.shape[1:], lses.dtype)), outs.dim() == 4
    parts, whole = _rows(outs, lses, packed), _rows(*results, packed)
    if len(outs) > _SPLITS_AT_ONCE and whole[0].numel() < _MANY_ELEMENTS:
        merge_splits(plan, [*parts, None], [*whole, None])
    else:
        _merge(plan, [*parts, None], [*whole, None], 2 if len(outs) <= 2 else 4, _width(parts[0], whole[0]))
    return results


def _plan_backward(plan: Plan, outs: Any, lses: Any, out_gradient: Any, lse_gradient: Any) -> tuple[Any, Any]:
    results, packed = (plan.empty(outs.shape, outs.dtype), plan.empty(lses.shape, lses.dtype)), outs.dim() == 4
    pairs = (outs, lses), (out_gradient, lse_gradient), results
    parts, upstream, gradients = (_rows(out, lse, packed) for out, lse in pairs)
    width = _width(parts[0], upstream[0], gradients[0])
    lanes = min(power_of_two_from(outs.shape[-1] // (2 * width)), plan.site.target.wave_size)
    config = {"element": outs.dtype, "log2_lanes": lanes.bit_length() - 1, "width": width}
    plan.launch(
        templates.kernel("attention/merge_backward", **config), outs=parts[0].movedim(0, 3),
        lses=parts[1].movedim(0, 3), out_gradient=upstream[0], lse_gradient=upstream[1],
        outs_gradient=gradients[0].movedim(0, 3), lses_gradient=gradients[1].movedim(0, 3),
        grid=ceil_div(upstream[1].numel() * lanes, _THREADS),
    )  # fmt: skip
    return results


_op = Op(
    "merge_attention(Tensor outs, Tensor lses) -> (Tensor, Tensor)",
    _plan,
    lambda outs, lses: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
    check=lambda outs, lses: _check(outs.unbind(), lses.unbind()),
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    differentiate=lambda ctx, *gradients: _backward_op.call(*ctx.saved_tensors, *gradients),
)
_backward_op: Op = Op(
    "merge_attention_backward(Tensor outs, Tensor lses, Tensor out_gradient, Tensor lse_gradient) -> (Tensor, Tensor)",
    _plan_backward,
    lambda outs, lses, *gradients: (outs.new_empty(outs.shape), lses.new_empty(lses.shape)),
)
