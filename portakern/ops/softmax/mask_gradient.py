"""The gradient of a float mask that broadcasts, with no temporary as large as the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import partial_sums, templates
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.ops.softmax import sweep

_THREADS, _THREADS_IN_MULTIPROCESSOR = 256, 2048
_LEAST_TERMS = 16  # in a part
_MOST_PARTS = 64  # that are summed in one stage
_LEAST_RANK = 4  # so that one kernel serves scores of up to four dimensions


def summed(plan: Plan, y: Any, dy: Any, dim: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if y.numel() == 0:
        return plan.fill(plan.empty(shape, dtype))
    sums = plan.empty([1 if n == dim % y.dim() else size for n, size in enumerate(y.shape)], torch.float32)
    sweep.launch(plan, "row_sums", (y, dy, None), dim, {"sums": sums}, {})

    entries = math.prod(shape)
    terms = y.numel() // entries
    busy_parts = ceil_div(plan.site.device.multiprocessors * _THREADS_IN_MULTIPROCESSOR, entries)
    terms_in_part = max(ceil_div(terms, busy_parts), _LEAST_TERMS)
    groups = _groups(ceil_div(terms, terms_in_part))
    parts = round_up(ceil_div(terms, terms_in_part), groups)
    gradient = plan.empty(shape, dtype) if parts == 1 else plan.empty((parts, entries), torch.float32)
    views = [_by_entry(tensor, tuple(shape)) for tensor in (y, dy, sums.expand(y.shape))]
    kernel = templates.kernel(
        "softmax/mask_gradient", element=y.dtype, upstream=dy.dtype, output=gradient.dtype, rank=views[0].dim()
    )
    plan.launch(
        kernel, y=views[0], dy=views[1], row_sums=views[2], parts=gradient.view(parts, entries), terms=terms,
        terms_in_part=terms_in_part, grid=ceil_div(parts * entries, _THREADS),
    )  # fmt: skip
    if groups > 1:
        gradient = partial_sums.summed(plan, gradient.view(groups, -1, entries), (groups, entries), torch.float32)
    return partial_sums.summed(plan, gradient[None], shape, dtype) if parts > 1 else gradient


def _groups(parts: int) -> int:
    """One thread sums an entry's parts, so many are first summed in groups."""
    return math.isqrt(parts) if parts > _MOST_PARTS else 1


def _by_entry(tensor: torch.Tensor, mask_shape: tuple[int, ...]) -> torch.Tensor:
    """With its dimensions in the order that kernels/softmax/mask_gradient.h wants."""
    tensor = tensor[(None,) * (_LEAST_RANK - tensor.dim())]
    sizes = (1,) * (tensor.dim() - len(mask_shape)) + mask_shape
    *repeated, longest = sorted((n for n, size in enumerate(sizes) if size == 1), key=tensor.size)
    return tensor.permute(*repeated, *(n for n, size in enumerate(sizes) if size != 1), longest)


op = Op(
    "softmax_mask_backward(Tensor y, Tensor dy, int dim, SymInt[] shape, ScalarType dtype) -> Tensor",
    summed,
    lambda y, dy, dim, shape, dtype: y.new_empty(shape, dtype=dtype),
)
