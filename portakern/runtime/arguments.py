"""Checks a kernel's arguments against its manifest, and lays them out as its parameters."""

from __future__ import annotations

import functools
import math
import numbers
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from portakern.runtime.drivers.base import Extent
from portakern.runtime.manifest import Kind, Manifest, Parameter

VECTOR_BYTES = 16
INT32_MAX = 2**31 - 1

_ADDRESS_AT = {Kind.POINTER: 0, Kind.TENSOR: 0, Kind.SOURCE: 8, Kind.MAPPED_SOURCE: 128}  # bytes into a parameter


@dataclass
class Packed:
    """Everything but the tensors' addresses, which change from launch to launch."""

    data: bytearray
    extents: list[Extent] = field(default_factory=list)  # one for each tensor
    given: list[str] = field(default_factory=list)  # their names
    mapped: dict[int, Parameter] = field(default_factory=dict)  # those that have tensor maps, by their places
    absent: list[str] = field(default_factory=list)  # the names of the tensors that were None
    counter_word: int | None = None
    jobs: int | None = None


def in_order(kernel: str, manifest: Manifest, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One value for each parameter."""
    if not named:
        if len(positional) != len(manifest.parameters):
            raise TypeError(f"{kernel} takes {len(manifest.parameters)} arguments, got {len(positional)}")
        return list(positional)
    names = [parameter.name for parameter in manifest.parameters[len(positional) :]]
    if not all(names):
        raise TypeError(f"{kernel} takes arguments by name only where PK_FIELDS declares them, got {', '.join(named)}")
    if unknown := [name for name in named if name not in names]:
        raise TypeError(f"{kernel} got {', '.join(unknown)}, but what it has left to take is: {', '.join(names)}")
    if missing := [name for name in names if name not in named]:
        raise TypeError(f"{kernel} lacks its arguments {', '.join(missing)}")
    return [*positional, *(named[name] for name in names)]


def pack(kernel: str, manifest: Manifest, arguments: Sequence[Any]) -> Packed:
    packed = Packed(bytearray(manifest.size))
    for position, (parameter, value) in enumerate(zip(manifest.parameters, arguments, strict=True)):
        try:
            if parameter.kind == Kind.SCALAR:
                _write_scalar(packed.data, parameter, value)
            elif parameter.kind == Kind.JOBS:
                packed.data[parameter.offset + 8 : parameter.offset + 12] = _scalar(torch.int32, value)
                packed.counter_word, packed.jobs = parameter.offset // 8, int(value)
            elif value is not None:
                _pack_tensor(packed, parameter, value)
            else:
                packed.absent.append(parameter.name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"argument {parameter.name or position} of {kernel} {error}") from None
    return packed


def is_source(tensor: torch.Tensor) -> bool:
    """Whether rings can load from it: its rows are distinct, and made of whole, aligned 16-byte vectors."""
    shape, steps, width = tensor.shape, tensor.stride(), VECTOR_BYTES // tensor.itemsize
    whole = steps[-1] == 1 and math.gcd(width, shape[-1], *_strides(shape, steps)[:-1]) == width
    distinct = shape[-2] == 1 or steps[-2] > 0
    return 0 in shape or (whole and distinct and tensor.data_ptr() % VECTOR_BYTES == 0)


def _write_scalar(data: Any, parameter: Parameter, value: Any) -> None:
    data[parameter.offset : parameter.offset + parameter.size] = _scalar(parameter.dtype, value)


def _write_layout(data: Any, parameter: Parameter, itemsize: int, shape: Sequence[int], steps: Sequence[int]) -> Extent:
    at, strides = parameter.offset + _ADDRESS_AT[parameter.kind], _strides(shape, steps)
    if parameter.kind is not Kind.POINTER:
        _layout_struct(parameter.rank).pack_into(data, at + 8, *shape, *strides)
    return Extent(at // 8, itemsize, shape, strides, parameter.writable)


def writer(data: Any, parameter: Parameter) -> Callable[..., None]:
    """What writes an int parameter, or a tensor's sizes and then its strides, quickly and with no checks."""
    if parameter.kind is Kind.SCALAR:
        return functools.partial(struct.pack_into, {4: "<i", 8: "<q"}[parameter.size], data, parameter.offset)
    at = parameter.offset + _ADDRESS_AT[parameter.kind] + 8
    return functools.partial(_layout_struct(parameter.rank).pack_into, data, at)


def laid_out(extent: Extent, layout: Sequence[int]) -> Extent:
    """With other sizes and strides."""
    shape = layout[: len(extent.shape)]
    return Extent(extent.word, extent.element_bytes, shape, _strides(shape, layout[len(shape) :]), extent.writable)


@functools.cache
def _layout_struct(rank: int) -> struct.Struct:
    return struct.Struct(f"<{2 * rank}q")


def _strides(shape: Sequence[int], steps: Sequence[int]) -> list[int]:
    """torch leaves any stride on a dimension of one."""
    return [0 if size == 1 else step for size, step in zip(shape, steps, strict=True)]


def _scalar(dtype: Any, value: Any) -> bytes:
    if dtype.is_floating_point:
        if not isinstance(value, (float, numbers.Real)):
            raise TypeError(f"must be a number, got {type(value).__name__}")
        if dtype == torch.float32 and abs(float(value)) < 3e38:
            return struct.pack("<f", value)
        exact = torch.tensor([float(value)], dtype=torch.float64, device="cpu")
        return exact.to(dtype).view(torch.uint8).numpy().tobytes()
    if type(value) is not int and (isinstance(value, torch.Tensor) or not hasattr(value, "__index__")):
        raise TypeError(f"must be an integer, got {type(value).__name__}")
    number = operator.index(value)
    try:
        return (bool(number) if dtype == torch.bool else number).to_bytes(
            dtype.itemsize, "little", signed=dtype.is_signed
        )
    except OverflowError:
        raise ValueError(f"must fit {dtype}, got {value}") from None


def _pack_tensor(packed: Packed, parameter: Parameter, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"must be a tensor or None, got {type(tensor).__name__}")
    if parameter.dtype not in (None, tensor.dtype):
        raise TypeError(f"must have dtype {parameter.dtype}, got {tensor.dtype}")
    shape = tensor.shape
    if parameter.kind != Kind.POINTER and len(shape) != parameter.rank:
        raise ValueError(f"must have {parameter.rank} dimensions, got shape {tuple(shape)}")
    if parameter.kind in (Kind.SOURCE, Kind.MAPPED_SOURCE) and not (is_source(tensor) and max(shape) <= INT32_MAX):
        raise ValueError(
            "is a pk::Source, so its rows must be whole, aligned 16-byte vectors and its sizes under 2**31, "
            f"got shape {tuple(shape)} with strides {tensor.stride()}"
        )
    extent = _write_layout(packed.data, parameter, tensor.itemsize, shape, tensor.stride())
    packed.extents.append(extent)
    packed.given.append(parameter.name)
    if parameter.kind == Kind.MAPPED_SOURCE and 0 not in shape:
        packed.mapped[len(packed.given) - 1] = parameter
