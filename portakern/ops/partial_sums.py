"""Sums the partial results of jobs that shared one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from portakern import arguments
from portakern.dispatch import Site
from portakern.ops import templates
from portakern.ops.sizes import ceil_div

_THREADS = 256


def prepare(
    site: Site, parts: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Callable[[torch.Tensor], torch.Tensor]:
    """What sums memory laid out as these [rows, parts, cols] into a new tensor, which is given that shape."""
    rows, _, cols = parts.shape
    allocate = site.allocator(tuple(shape), dtype)
    example = allocate().view(rows, cols)
    width = 4 if cols % 4 == 0 and arguments.is_source(parts) and arguments.is_source(example) else 1
    kernel = templates.kernel("reduce/sum_parts", input=parts.dtype, output=dtype, width=width)
    launch = kernel.prepare(parts=parts, sum=example, grid=ceil_div(rows * cols, _THREADS * width))

    def summed(parts: torch.Tensor) -> torch.Tensor:
        launch(parts=parts, sum=(total := allocate()))
        return total

    return summed
