"""Merges attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern import arguments, arrays, dispatch
from portakern.launch import Launch
from portakern.ops import checks, templates
from portakern.ops.op import Op, Plan
from portakern.ops.sizes import ceil_div, power_of_two_from

_THREADS = 128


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


def kernel_for_splits(dtype: torch.dtype) -> templates.Instance:
    """Split keys give few rows and many parts. With one element to a thread, even one token keeps loads in flight."""
    return templates.kernel("attention/merge", input=torch.float32, output=dtype, residuals=True, at_once=16, width=1)


def prepare(kernel: templates.Instance, parts: Sequence[Any], whole: Sequence[Any]) -> Launch:
    """Each is an output [B, H, T, D], an lse [B, H, T] and its residual or None. `parts` has a dimension before."""
    rows, runs = whole[1].numel(), whole[0].shape[-1] // kernel.config["width"]
    # A few rows are spread over as many threads as they can use; many rows give each thread two runs.
    lanes = max(power_of_two_from(runs if rows < 2**12 else runs // 2), kernel.config["at_once"])
    outs, lses, residuals = (None if values is None else values.movedim(0, 3) for values in parts)
    return kernel.prepare(
        outs=outs, lses=lses, residuals=residuals, out=whole[0], lse=whole[1], residual=whole[2],
        log2_lanes=lanes.bit_length() - 1, grid=ceil_div(rows * lanes, _THREADS),
    )  # fmt: skip


def _width(*tensors: torch.Tensor) -> int:
    return arguments.VECTOR_BYTES // tensors[0].itemsize if all(map(arguments.is_source, tensors)) else 1


def _prepare_forward(parts: Sequence[torch.Tensor], whole: Sequence[torch.Tensor]) -> Launch:
    kernel = templates.kernel(
        "attention/merge", input=parts[0].dtype, output=whole[0].dtype, residuals=False,
        at_once=2 if len(parts[0]) <= 2 else 4, width=_width(parts[0], whole[0]),
    )  # fmt: skip
    return prepare(kernel, [*parts, None], [*whole, None])


def _prepare_backward(
    parts: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
) -> Launch:
    outs, width = parts[0], _width(parts[0], upstream[0], gradients[0])
    lanes = min(power_of_two_from(outs.shape[-1] // (2 * width)), dispatch.site_of(outs.device).target.wave_size)
    kernel = templates.kernel(
        "attention/merge_backward", element=outs.dtype, log2_lanes=lanes.bit_length() - 1, width=width
    )
    return kernel.prepare(
        outs=outs.movedim(0, 3), lses=parts[1].movedim(0, 3), out_gradient=upstream[0], lse_gradient=upstream[1],
        outs_gradient=gradients[0].movedim(0, 3), lses_gradient=gradients[1].movedim(0, 3),
        grid=ceil_div(upstream[1].numel() * lanes, _THREADS),
    )  # fmt: skip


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


def _plan(outs: torch.Tensor, lses: torch.Tensor, *gradients: torch.Tensor) -> Plan:
    """Given the gradients of the merged out and lse, it is the backward pass."""
    _check(outs.unbind(), lses.unbind())
    site, packed, dtype = dispatch.site_of(outs.device), outs.dim() == 4, outs.dtype
    out_shape, lse_shape = (tuple(parts.shape[0 if gradients else 1 :]) for parts in (outs, lses))

    new_out, new_lse = site.allocator(out_shape, dtype), site.allocator(lse_shape, torch.float32)
    parts, written = _rows(outs, lses, packed), _rows(new_out(), new_lse(), packed)
    if gradients:
        launch = _prepare_backward(parts, _rows(gradients[0], gradients[1], packed), written)
    else:
        launch = _prepare_forward(parts, written)

    def plan(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        results = new_out(), new_lse()
        launch(*tensors, *results)
        return results

    return plan


_op = Op(
    "merge_attention(Tensor outs, Tensor lses) -> (Tensor, Tensor)",
    _plan,
    lambda outs, lses: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    differentiate=lambda ctx, *gradients: _backward_op.call(*ctx.saved_tensors, *gradients),
)
_backward_op: Op = Op(
    "merge_attention_backward(Tensor outs, Tensor lses, Tensor out_gradient, Tensor lse_gradient) -> (Tensor, Tensor)",
    _plan,
    lambda outs, lses, *gradients: (outs.new_empty(outs.shape), lses.new_empty(lses.shape)),
)
