"""The gradient of a float mask that broadcasts, with no temporary as large as the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from portakern import dispatch
from portakern.kernel import Kernel
from portakern.ops import partial_sums, templates
from portakern.ops.op import Op, Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.ops.softmax import sweep

_THREADS, _THREADS_IN_MULTIPROCESSOR = 256, 2048
_LEAST_TERMS = 16  # in a part
_MOST_PARTS = 64  # that are summed in one stage
_LEAST_RANK = 4  # so that one kernel serves scores of up to four dimensions


def kernel(element: torch.dtype, upstream: torch.dtype, output: torch.dtype, rank: int = _LEAST_RANK) -> Kernel:
    return templates.kernel("softmax/mask_gradient", element=element, upstream=upstream, output=output, rank=rank)


def _plan(y: torch.Tensor, dy: torch.Tensor, dim: int, shape: Sequence[int], dtype: torch.dtype) -> Plan:
    site, shape = dispatch.site_of(y.device), tuple(shape)
    if y.numel() == 0:
        return lambda y, dy: site.empty(shape, dtype=dtype).zero_()

    sums_shape = tuple(1 if n == dim % y.dim() else size for n, size in enumerate(y.shape))
    sums = site.empty(sums_shape, dtype=torch.float32)
    sum_rows = sweep.prepare("row_sums", (y, dy, None), dim, {"sums": sums}, {})

    entries = math.prod(shape)
    terms = y.numel() // entries
    busy_parts = ceil_div(site.device.multiprocessors * _THREADS_IN_MULTIPROCESSOR, entries)
    terms_in_part = max(ceil_div(terms, busy_parts), _LEAST_TERMS)
    groups = _groups(ceil_div(terms, terms_in_part))
    parts = round_up(ceil_div(terms, terms_in_part), groups)
    written = dtype if parts == 1 else torch.float32
    views = [_by_entry(tensor, shape) for tensor in (y, dy, sums.expand(y.shape))]
    gather = kernel(y.dtype, dy.dtype, written, views[0].dim()).prepare(
        y=views[0], dy=views[1], row_sums=views[2], parts=site.empty((parts, entries), dtype=written), terms=terms,
        terms_in_part=terms_in_part, grid=ceil_div(parts * entries, _THREADS),
    )  # fmt: skip

    stages = []  # each sums the results of the one before
    if groups > 1:
        grouped = site.empty((groups, parts // groups, entries), dtype=torch.float32)
        stages.append(partial_sums.prepare(site, grouped, (groups, entries), torch.float32))
    if parts > 1:
        last = site.empty((1, groups if groups > 1 else parts, entries), dtype=torch.float32)
        stages.append(partial_sums.prepare(site, last, shape, dtype))

    def plan(y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        sums = site.empty(sums_shape, dtype=torch.float32)
        sum_rows(first=y, second=dy, sums=sums)
        gradient = site.empty(shape if parts == 1 else (parts, *shape), dtype=written)
        gather(y=y, dy=dy, row_sums=sums, parts=gradient)
        for stage in stages:
            gradient = stage(gradient)
        return gradient

    return plan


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
    _plan,
    lambda y, dy, dim, shape, dtype: y.new_empty(shape, dtype=dtype),
)
