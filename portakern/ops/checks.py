"""Argument checks whose messages name the argument, what it got and what it wants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
LONGEST = 2**30  # of one dimension: kernels count along it in 32 bits, with room for a last tile


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, a NumPy array or a CuPy array, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if value.dtype not in dtypes:
        cast = f"; cast it with {name}.float()" if value.dtype == torch.float64 and torch.float32 in dtypes else ""
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {value.dtype}{cast}")


def dtype(name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    if value is not None and value not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {value!r}")


def rank(name: str, value: torch.Tensor, dimensions: Sequence[str]) -> None:
    if value.dim() != len(dimensions):
        raise ValueError(f"{name} must have shape [{', '.join(dimensions)}], got {list(value.shape)}")


def length(what: str, size: int) -> None:
    if size > LONGEST:
        raise ValueError(f"{what} must be at most 2**30, got {size}")


def same_device(**tensors: torch.Tensor | None) -> None:
    (first_name, first), *others = ((name, value) for name, value in tensors.items() if value is not None)
    for name, value in others:
        if value.device != first.device:
            raise ValueError(f"{name} must be on {first.device} as {first_name} is, got {value.device}")


def not_implemented(op: str, **given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"{op} does not implement {name}")


def _either(dtypes: Sequence[torch.dtype]) -> str:
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last
