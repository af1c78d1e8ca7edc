"""Softmax in plain PyTorch."""

from __future__ import annotations

from typing import Any

from portakern import arrays
from portakern.ops import checks


@arrays.accepted
def softmax(
    x: Any, dim: int = -1, dtype: Any = None, *, scale: float = 1.0, causal: bool = False, mask: Any = None
) -> Any:
    checks.not_implemented("softmax", scale=scale != 1.0, causal=causal, mask=mask is not None)
    x = x.to(dtype or x.dtype)
    if x.numel() == 0:
        return x.clone()
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)
