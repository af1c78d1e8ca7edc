"""Sums the partial results of jobs that shared one."""

from __future__ import annotations

import torch

from portakern import arguments
from portakern.launch import Launch
from portakern.ops import plans

_THREADS = 256


def prepare(parts: torch.Tensor, total: torch.Tensor) -> Launch:
    """From [rows, parts, cols] to [rows, cols]."""
    width = 4 if total.shape[1] % 4 == 0 and arguments.is_source(parts) and arguments.is_source(total) else 1
    kernel = plans.kernel("sum_parts", input=parts.dtype, output=total.dtype, width=width)
    return kernel.prepare(parts, total, grid=plans.ceil_div(total.numel(), _THREADS * width))
