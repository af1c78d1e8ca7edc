"""Puts a plan's tensors into the forms that kernels load. Each is a view where it can be, and otherwise a copy."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from portakern.ops.plan import Plan
from portakern.ops.sizes import round_up
from portakern.runtime import arguments


def as_source(plan: Plan, tensor: torch.Tensor) -> torch.Tensor:
    """With rows that rings can load: aligned, and padded with zeros.

    A product reads each operand many times, so one copy costs less than narrow loads in its main loop would.
    """
    if arguments.is_source(tensor):
        return tensor
    cols = tensor.shape[-1]
    padded = plan.empty((*tensor.shape[:-1], round_up(cols, arguments.VECTOR_BYTES // tensor.itemsize)), tensor.dtype)
    if padded.shape[-1] > cols:
        plan.fill(padded[..., cols:])
    plan.fill(padded[..., :cols], tensor)
    return padded


def contiguous(plan: Plan, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    return plan.fill(plan.empty(tensor.shape, dtype or tensor.dtype), tensor)


def reshaped(plan: Plan, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    try:
        return tensor.view(shape)
    except RuntimeError:
        return contiguous(plan, tensor).view(shape)


def present(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def in_whole_vectors(dtype: torch.dtype, *widths: int) -> bool:
    """Whether the rows of new tensors that are so wide are made of aligned vectors."""
    return all(width * dtype.itemsize % arguments.VECTOR_BYTES == 0 for width in widths)
