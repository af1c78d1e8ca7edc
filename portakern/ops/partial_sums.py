"""Sums the partial results of jobs that shared one."""

from __future__ import annotations

import torch

from portakern.launch import Launch
from portakern.ops import plans

_THREADS = 256


def prepare(parts: torch.Tensor, total: torch.Tensor) -> Launch:
    """From [rows, parts, cols] to [rows, cols]."""
    kernel = plans.kernel("sum_parts", input=parts.dtype, output=total.dtype)
    return kernel.prepare(parts, total, grid=plans.ceil_div(total.numel(), _THREADS))
