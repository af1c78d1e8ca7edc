"""Other libraries' arrays in and out, sharing memory with the torch tensors that stand for them.

NumPy and CuPy are known by name. Any other array comes and goes by DLPack, which also orders the two sides' streams.
"""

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

from portakern.runtime import cupy_streams


def is_array(value: object) -> bool:
    return not isinstance(value, torch.Tensor) and hasattr(type(value), "__dlpack__")


def call_with_tensors(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls `function` with tensors in place of arrays. The results are of the first argument's kind."""
    name, first = next(iter(arguments.items()))
    if isinstance(first, (list, tuple)) and first and (is_array(first[0]) or isinstance(first[0], torch.Tensor)):
        first = first[0]
    if not is_array(first) and not isinstance(first, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, a NumPy array or a CuPy array, got {type(first).__name__}")
    with stream_of(first):
        tensors = {name: _converted(name, value) for name, value in arguments.items()}  # held until the results are out
        result = function(**tensors)
        return tuple(_like(first, part) for part in result) if isinstance(result, tuple) else _like(first, result)


def accepted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for functions of tensors, where the time of a call does not matter."""

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        return call_with_tensors(function, **inspect.signature(function).bind(*args, **options).arguments)

    return wrapper


def stream_of(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Puts torch's work in the order of CuPy's current stream, if `value` is a CuPy array."""
    return cupy_streams.following(value.device) if _is_cupy(value) else contextlib.nullcontext()


def to_tensor(name: str, array: Any, *, written: bool = False) -> torch.Tensor:
    """Shares the array's memory, but for layouts that torch cannot express."""
    if not isinstance(array, numpy.ndarray) and not _is_cupy(array):
        return _imported(name, array, written)
    expressible = array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    expressible = expressible and getattr(array.flags, "aligned", True)
    if written and not (expressible and getattr(array.flags, "writeable", True)):
        raise ValueError(f"{name} is written to, so it must be writeable and aligned, with no negative strides")
    if not expressible:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.name == "bfloat16":  # from ml_dtypes, which neither torch nor NumPy's DLPack knows
        return to_tensor(name, array.view(numpy.int16)).view(torch.bfloat16)
    if array.dtype.name == "float8_e4m3fn":
        return to_tensor(name, array.view(numpy.int8)).view(torch.float8_e4m3fn)
    if _is_cupy(array):
        return torch.from_dlpack(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        try:
            return torch.from_numpy(array)
        except TypeError:
            raise TypeError(f"{name} has dtype {array.dtype}, which torch cannot hold") from None


def _imported(name: str, array: Any, written: bool) -> torch.Tensor:
    """By way of NumPy where possible, which heeds read-only flags. On a negative stride, torch ends the process."""
    with contextlib.suppress(BufferError, RuntimeError, TypeError):
        if array.__dlpack_device__()[0] == torch.utils.dlpack.DLDeviceType.kDLCPU:
            array = numpy.from_dlpack(array)
    if isinstance(array, numpy.ndarray):
        return to_tensor(name, array, written=written)
    try:
        return torch.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name}, a {type(array).__name__}, cannot be shared with torch by DLPack: {error}") from None


def _is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def _converted(name: str, value: Any) -> Any:
    if is_array(value):
        return to_tensor(name, value)
    if isinstance(value, (list, tuple)):
        return type(value)(_converted(name, part) for part in value)
    if name.endswith("dtype") and value is not None and not isinstance(value, torch.dtype):
        try:
            return to_tensor(name, numpy.empty(0, value)).dtype
        except TypeError:
            raise TypeError(f"{name} must be a torch or NumPy dtype, got {value!r}") from None
    return value


def _like(example: object, tensor: torch.Tensor) -> Any:
    """An array whose library cannot take one back gets a tensor, which is itself a DLPack producer."""
    if isinstance(example, torch.Tensor):
        return tensor
    if not isinstance(example, numpy.ndarray) and not _is_cupy(example):
        namespace = getattr(example, "__array_namespace__", None)
        return namespace().from_dlpack(tensor.detach()) if namespace else tensor
    if tensor.dtype == torch.bfloat16:
        if "ml_dtypes" not in sys.modules:
            raise TypeError("NumPy and CuPy have no bfloat16: import ml_dtypes, or ask for float16 or float32")
        return _like(example, tensor.detach().view(torch.int16)).view(sys.modules["ml_dtypes"].bfloat16)
    return sys.modules["cupy"].from_dlpack(tensor.detach()) if _is_cupy(example) else tensor.detach().numpy()
