"""Follows torch's autocast as its own ops do."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks


def dtype_for(x: Any) -> torch.dtype | None:
    """None where autocast is off."""
    kind = "" if not isinstance(x, torch.Tensor) else "cuda" if x.is_cuda else "cpu" if x.is_cpu else ""
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def factors(*tensors: Any) -> tuple[Any, ...]:
    """Casts them as for a product. What torch would not cast is left for the checks."""
    lower = dtype_for(tensors[0])
    if lower is None:
        return tensors
    return tuple(x.to(lower) if getattr(x, "dtype", None) in checks.FLOATS else x for x in tensors)
