"""Sums the partial results of jobs that shared one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from portakern.ops import templates
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.runtime import arguments

_THREADS = 256


def summed(plan: Plan, parts: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Sums [rows, parts, cols] into a new tensor, which is given that shape."""
    (rows, _, cols), total = parts.shape, plan.empty(shape, dtype)
    matrix = total.view(rows, cols)
    width = 4 if cols % 4 == 0 and arguments.is_source(parts) and arguments.is_source(matrix) else 1
    kernel = templates.kernel("reduce/sum_parts", input=parts.dtype, output=dtype, width=width)
    plan.launch(kernel, parts=parts, sum=matrix, grid=ceil_div(rows * cols, _THREADS * width))
    return total
