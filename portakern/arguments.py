"""Checks a kernel's arguments against its manifest, and lays them out as its parameters."""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from portakern.drivers.base import Extent, MapLayout
from portakern.manifest import Kind, Manifest, Parameter

VECTOR_BYTES = 16
INT32_MAX = 2**31 - 1


@dataclass
class Packed:
    """Everything but the tensors' addresses, which change from launch to launch."""

    data: bytearray
    extents: list[Extent] = field(default_factory=list)  # one for each tensor
    maps: list[tuple[int, int, MapLayout]] = field(default_factory=list)  # byte offset, its address word, layout
    given: list[str] = field(default_factory=list)  # their names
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
        name = f"argument {parameter.name or position} of {kernel}"
        if parameter.kind == Kind.SCALAR:
            packed.data[parameter.offset : parameter.offset + parameter.size] = _scalar(name, parameter.dtype, value)
        elif parameter.kind == Kind.JOBS:
            packed.data[parameter.offset + 8 : parameter.offset + 12] = _scalar(name, torch.int32, value)
            packed.counter_word, packed.jobs = parameter.offset // 8, int(value)
        elif value is not None:
            _pack_tensor(packed, name, parameter, value)
            packed.given.append(parameter.name)
        else:
            packed.absent.append(parameter.name)
    return packed


def is_source(tensor: torch.Tensor) -> bool:
    """Whether rings can load from it: its rows are distinct, and made of whole, aligned 16-byte vectors."""
    width, strides = VECTOR_BYTES // tensor.itemsize, _strides(tensor)
    whole = tensor.stride(-1) == 1 and tensor.shape[-1] % width == 0 and all(s % width == 0 for s in strides[:-1])
    distinct = tensor.shape[-2] == 1 or strides[-2] > 0
    return tensor.numel() == 0 or (whole and distinct and tensor.data_ptr() % VECTOR_BYTES == 0)


def _strides(tensor: torch.Tensor) -> list[int]:
    """torch leaves any stride on a dimension of one."""
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _scalar(name: str, dtype: Any, value: Any) -> bytes:
    if dtype.is_floating_point:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        if dtype == torch.float32 and abs(float(value)) < 3e38:
            return struct.pack("<f", value)
        return (
            torch.tensor([float(value)], dtype=torch.float64, device="cpu")
            .to(dtype)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    if isinstance(value, torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    try:
        number = operator.index(value)
        return (bool(number) if dtype == torch.bool else number).to_bytes(
            dtype.itemsize, "little", signed=dtype.is_signed
        )
    except OverflowError:
        raise ValueError(f"{name} must fit {dtype}, got {value}") from None


def _extent(offset: int, parameter: Parameter, tensor: torch.Tensor) -> Extent:
    return Extent(offset // 8, tensor.itemsize, tuple(tensor.shape), tuple(_strides(tensor)), parameter.writable)


def _pack_tensor(packed: Packed, name: str, parameter: Parameter, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor or None, got {type(tensor).__name__}")
    if parameter.dtype not in (None, tensor.dtype):
        raise TypeError(f"{name} must have dtype {parameter.dtype}, got {tensor.dtype}")
    if parameter.kind == Kind.POINTER:
        packed.extents.append(_extent(parameter.offset, parameter, tensor))
        return
    if tensor.dim() != parameter.rank:
        raise ValueError(f"{name} must have {parameter.rank} dimensions, got shape {tuple(tensor.shape)}")
    if parameter.kind != Kind.TENSOR and not (is_source(tensor) and max(tensor.shape) <= INT32_MAX):
        raise ValueError(
            f"{name} is a pk::Source, so its rows must be whole, aligned 16-byte vectors and its sizes under 2**31, "
            f"got shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )

    at = parameter.offset + {Kind.TENSOR: 0, Kind.SOURCE: 8, Kind.MAPPED_SOURCE: 128}[parameter.kind]
    strides = _strides(tensor)
    struct.pack_into(f"<{2 * parameter.rank}q", packed.data, at + 8, *tensor.shape, *strides)
    packed.extents.append(_extent(at, parameter, tensor))
    if parameter.kind == Kind.MAPPED_SOURCE and tensor.numel():
        # A broadcast dimension becomes one of size one, whose stride is never used but must be valid.
        sizes = tuple(size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True))
        byte_strides = tuple(stride * tensor.itemsize or VECTOR_BYTES for stride in strides)
        layout = MapLayout(tensor.itemsize, sizes[::-1], byte_strides[::-1], parameter.box[1], parameter.box[0])
        packed.maps.append((parameter.offset, at // 8, layout))
