"""Plans the inverse and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.operands import in_whole_vectors, reshaped
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, power_of_two_from
from portakern.runtime.targets import Target

LARGEST = 128  # also the rows that one block takes


def _as_bsnd(plan: Plan, a: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "bsnd":
        return a
    return reshaped(plan, a, (-1, a.shape[-3] if a.dim() > 2 else 1, *a.shape[-2:])).transpose(1, 2)


def solve(
    plan: Plan, inputs: Sequence[torch.Tensor], offsets: Any, layout: str, upper: bool, dtype: torch.dtype
) -> torch.Tensor:
    """The inputs are A for the inverse, or X and its gradient for the backward pass."""
    shape, result = inputs[0].shape, plan.empty(inputs[0].shape, dtype)
    if result.numel() == 0:
        return result
    batch, length, heads, size = shape if layout == "bsnd" else (math.prod(shape[:-2]), shape[-1], 1, shape[-1])
    slots = batch * ceil_div(length, size) if offsets is None else length // size + len(offsets) + 1
    checks.length("the number of chunks", slots * heads)

    chunk, is_backward = max(power_of_two_from(size), 16), len(inputs) == 2
    kernel = templates.kernel(
        "inverse/backward" if is_backward else "inverse/forward", input=inputs[0].dtype, output=dtype,
        **({"upstream": inputs[1].dtype} if is_backward else {"whole_vectors": in_whole_vectors(dtype, size)}),
        chunk=chunk, upper=upper, packed=offsets is not None, offset=torch.int32 if offsets is None else offsets.dtype,
        resident=_resident(plan.site.target, chunk, is_backward),
    )  # fmt: skip
    views: Any = (_as_bsnd(plan, tensor, layout) for tensor in (*inputs, result))
    named = dict(zip(("x", "g", "da") if is_backward else ("a", "x"), views, strict=True))
    plan.launch(kernel, **named, offsets=offsets, grid=ceil_div(slots * heads * chunk, LARGEST))
    return result


def _resident(target: Target, chunk: int, backward: bool) -> int:
    """A block loads, solves and stores in turn, so as many run at once as leave each lane the registers it needs."""
    if target.bulky_operands:
        return 1
    if backward:
        return 2 if chunk == 128 else 4
    return {16: 7, 32: 8 if target.asynchronous_products else 7, 64: 6, 128: 4}[chunk]
