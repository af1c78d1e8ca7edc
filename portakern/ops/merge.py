"""Merges attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern import arrays, dispatch
from portakern.launch import Launch
from portakern.ops import checks, plans, registry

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
    if not all(isinstance(part, torch.Tensor) for part in (*outs, *lses)):
        checks.tensors_or_arrays(_named(outs, lses))
        return arrays.call_with_tensors(merge_attention, outs=list(outs), lses=list(lses))
    _check(outs, lses)
    return _op(*(parts if isinstance(parts, torch.Tensor) else torch.stack(list(parts)) for parts in (outs, lses)))


def prepare(parts: Sequence[Any], whole: Sequence[Any]) -> Launch:
    """Each is an output [B, H, T, D], an lse [B, H, T] and its residual or None. `parts` has a dimension before."""
    out, rows = whole[0], whole[1].numel()
    checks.length("the number of rows to merge", rows)
    # A few rows are spread over as many threads as they can use; many rows give each thread several columns.
    lanes = plans.power_of_two_from(out.shape[-1] if rows < 2**12 else out.shape[-1] // 4)
    return plans.kernel("merge/forward", input=parts[0].dtype, output=out.dtype).prepare(
        *(None if values is None else values.movedim(0, 3) for values in parts), *whole, lanes.bit_length() - 1,
        grid=plans.ceil_div(rows * lanes, _THREADS),
    )  # fmt: skip


def _named(outs: Sequence[Any], lses: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{n}]": part for name, parts in (("outs", outs), ("lses", lses)) for n, part in enumerate(parts)}


def _check(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> None:
    first = outs[0]
    checks.tensor("outs[0]", first, checks.FLOATS)
    if first.dim() not in (3, 4):
        raise ValueError(f"outs[0] must have shape [B, T, H, D] or [total, H, D], got {list(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for name, part in _named(outs, lses).items():
        dtype, shape = (first.dtype, first.shape) if name.startswith("outs") else (torch.float32, lse_shape)
        checks.tensor(name, part, (dtype,))
        if part.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(part.shape)}")
    checks.same_device(**_named(outs, lses))


def _rows(out: torch.Tensor, lse: torch.Tensor, packed: bool) -> list[torch.Tensor]:
    """As [..., B, H, T, D] and [..., B, H, T]."""
    return [(out.unsqueeze(-4) if packed else out).transpose(-2, -3), lse.unsqueeze(-3) if packed else lse]


def _run(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    empty, packed = dispatch.site_of(outs.device).empty, outs.dim() == 4
    out, lse = empty(outs.shape[1:], dtype=outs.dtype), empty(lses.shape[1:], dtype=lses.dtype)
    prepare([*_rows(outs, lses, packed), None], [*_rows(out, lse, packed), None])(outs, lses, out, lse)
    return out, lse


def _run_backward(outs: torch.Tensor, lses: torch.Tensor, *gradients: torch.Tensor) -> Any:
    site, packed, rows = dispatch.site_of(outs.device), outs.dim() == 4, math.prod(lses.shape[1:])
    results = site.empty(outs.shape, dtype=outs.dtype), site.empty(lses.shape, dtype=lses.dtype)
    parts, parts_gradient = ([x.movedim(0, 3) for x in _rows(*pair, packed)] for pair in ((outs, lses), results))
    plans.kernel("merge/backward", element=outs.dtype)(
        *parts, *_rows(gradients[0], gradients[1], packed), *parts_gradient, rows,
        grid=plans.ceil_div(rows * site.target.wave_size, _THREADS),
    )  # fmt: skip
    return results


_op = registry.register(
    "merge_attention(Tensor outs, Tensor lses) -> (Tensor, Tensor)",
    _run,
    lambda outs, lses: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, *gradients: _backward_op(*ctx.saved_tensors, *gradients),
)
_backward_op: Any = registry.register(
    "merge_attention_backward(Tensor outs, Tensor lses, Tensor out_gradient, Tensor lse_gradient) -> (Tensor, Tensor)",
    _run_backward,
    lambda outs, lses, *gradients: (outs.new_empty(outs.shape), lses.new_empty(lses.shape)),
)
