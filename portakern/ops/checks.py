"""Argument checks whose messages name the argument, what it got and what it wants."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from portakern.runtime import arrays, settings

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
BYTES = (torch.int8, torch.float8_e4m3fn)  # of a cache
INDICES = (torch.int32, torch.int64)
LONGEST = 2**30  # of one dimension: kernels count along it in 32 bits, with room for a last tile


def dense(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, a NumPy array or a CuPy array, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    dense(name, value)
    if value.dtype not in dtypes:
        cast = f"; cast it with {name}.float()" if value.dtype == torch.float64 and torch.float32 in dtypes else ""
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {value.dtype}{cast}")


def has_arrays(*values: Any) -> bool:
    """Whether an op must go through `arrays.call_with_tensors`. What is neither array nor tensor fails later."""
    for value in values:  # noqa: SIM110, as a generator would take several times as long
        if value is not None and type(value) is not torch.Tensor and arrays.is_array(value):
            return True
    return False


def tensors_or_arrays(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) and not arrays.is_array(value):
            tensor(name, value, ())


def number(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    exact = float(value)
    if not (least <= exact <= most and -math.inf < exact < math.inf):
        raise ValueError(f"{name} must be a finite number from {least} to {most}, got {value}")
    return exact


def broadcasts(name: str, value: torch.Tensor, shape: Sequence[int], meaning: str) -> None:
    if value.dim() > len(shape) or any(
        value.shape[dim] != 1 and value.shape[dim] != shape[dim] for dim in range(-value.dim(), 0)
    ):
        raise ValueError(f"{name} must broadcast to {meaning}={list(shape)}, got shape {list(value.shape)}")


def constant(name: str, value: torch.Tensor | None, advice: str) -> None:
    if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} gets no gradient, but requires one: {advice}")


@functools.cache
def reads_indices() -> bool:
    """Whether index tensors are read back from the device and checked, which waits for it."""
    return settings.is_switched_on("PORTAKERN_CHECK")


def values_within(name: str, values: torch.Tensor, least: int, most: int | torch.Tensor) -> None:
    wrong = (values < least) | (values > most)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        bound = most if isinstance(most, int) else most[at].item()
        raise ValueError(f"{name}{list(at)} must be from {least} to {bound}, got {values[at].item()}")


def offsets(name: str, values: torch.Tensor, rows: int) -> None:
    values_within(name, values, 0, rows)
    if (values.diff() < 0).any():
        raise ValueError(f"{name} must not fall, but does after entry {(values.diff() < 0).nonzero()[0].item()}")


def dtype(name: str, value: Any, dtypes: Sequence[torch.dtype]) -> None:
    if value is not None and value not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {value!r}")


def rank(name: str, value: torch.Tensor, dimensions: Sequence[str]) -> None:
    if value.dim() != len(dimensions):
        raise ValueError(f"{name} must have shape [{', '.join(dimensions)}], got {list(value.shape)}")


def length(what: str, size: int, most: int = LONGEST) -> None:
    """A traced call is checked when it runs: a guard here would fail an export whose lengths have no bound."""
    if not torch.compiler.is_compiling() and isinstance(size, int) and size > most:
        raise ValueError(f"{what} must be at most 2**{most.bit_length() - 1}, got {size}")


def same_device(**tensors: torch.Tensor | None) -> None:
    (first_name, first), *others = ((name, value) for name, value in tensors.items() if value is not None)
    for name, value in others:
        if value.device != first.device:
            raise ValueError(f"{name} must be on {first.device} as {first_name} is, got {value.device}")


def _either(dtypes: Sequence[torch.dtype]) -> str:
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last
