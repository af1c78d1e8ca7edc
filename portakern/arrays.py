"""NumPy and CuPy arrays in and out, sharing memory with the torch tensors that stand for them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import torch


def is_array(value: object) -> bool:
    return isinstance(value, numpy.ndarray) or _is_cupy(value)


def call_with_tensors(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls `function` with tensors in place of arrays. The results are of the first argument's kind."""
    name, first = next(iter(arguments.items()))
    if isinstance(first, (list, tuple)) and first and (is_array(first[0]) or isinstance(first[0], torch.Tensor)):
        first = first[0]
    if not is_array(first) and not isinstance(first, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, a NumPy array or a CuPy array, got {type(first).__name__}")
    with stream_of(first):
        result = function(**{name: _converted(name, value) for name, value in arguments.items()})
        return tuple(_like(first, part) for part in result) if isinstance(result, tuple) else _like(first, result)


def accepted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for functions of tensors, where the time of a call does not matter."""

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        return call_with_tensors(function, **inspect.signature(function).bind(*args, **options).arguments)

    return wrapper


def stream_of(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes CuPy's current stream torch's, if `value` is a CuPy array."""
    if not _is_cupy(value):
        return contextlib.nullcontext()
    with value.device:
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    index = value.device.id
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, index) if stream else torch.cuda.default_stream(index))


def to_tensor(name: str, array: Any, *, written: bool = False) -> torch.Tensor:
    """Shares the array's memory, but for layouts that torch cannot express."""
    expressible = array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    expressible = expressible and getattr(array.flags, "aligned", True)
    if written and not (expressible and getattr(array.flags, "writeable", True)):
        raise ValueError(f"{name} is written to, so it must be writeable and aligned, with no negative strides")
    if not expressible:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if _is_cupy(array):
        return torch.from_dlpack(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        try:
            return torch.from_numpy(array)
        except TypeError:
            raise TypeError(f"{name} has dtype {array.dtype}, which torch cannot hold") from None


def _is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def _converted(name: str, value: Any) -> Any:
    if is_array(value):
        return to_tensor(name, value)
    if isinstance(value, (list, tuple)):
        return type(value)(_converted(name, part) for part in value)
    if name.endswith("dtype") and value is not None and not isinstance(value, torch.dtype):
        return torch.from_numpy(numpy.empty(0, value)).dtype
    return value


def _like(example: object, tensor: torch.Tensor) -> Any:
    if isinstance(example, torch.Tensor):
        return tensor
    if tensor.dtype == torch.bfloat16:
        raise TypeError("NumPy and CuPy have no bfloat16: ask for float16 or float32")
    return sys.modules["cupy"].from_dlpack(tensor) if _is_cupy(example) else tensor.numpy()
