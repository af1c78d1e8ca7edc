"""Weights from GGUF files. The gguf package reads them."""

from __future__ import annotations

import math
import mmap
import os
import re
from dataclasses import replace
from types import EllipsisType
from typing import Any

import numpy
import torch

from portakern.nn import gguf_header
from portakern.ops.int8.weight import by_block, check_block, check_weight, quantize
from portakern.runtime.errors import ToolchainError
from portakern.weights import Int8Weight, PackedWeight, packing

# A block of these is 32 small integers after one fp16 scale, which is an Int8Weight's own form.
_LOSSLESS = ("Q8_0", "Q4_0", "Q5_0")
_FLOATS = ("F16", "BF16", "F32")
TYPES = (*packing.TYPES, *_FLOATS)
_SLAB_ELEMENTS = 2**22


def _gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise ToolchainError("GGUF files need the gguf package: install portakern with its `gguf` extra.") from None
    return gguf


def read_gguf(path: str | os.PathLike[str]) -> Any:
    """gguf.GGUFReader(path), but a damaged file gives a ValueError, and any part of a split model gives all of it.

    `.tensors` then has the tensors of every part, and the rest is the first part's.
    """
    given = _read_file(path)
    count = _number(given, "split.count")
    if count is None or count < 2:
        return given
    named = re.fullmatch(r"(.*)-(\d{5})-of-\d{5}(\.gguf)", os.fspath(path), re.IGNORECASE | re.DOTALL)
    if not named:
        raise ValueError(f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05d}.gguf")
    paths = [f"{named[1]}-{number:05d}-of-{count:05d}{named[3]}" for number in range(1, count + 1)]
    if missing := [part for part in paths if not os.path.exists(part)]:
        raise FileNotFoundError(f"{path} is one of {count} parts, and these are missing: {', '.join(missing)}")

    parts = [given if part == os.fspath(path) else _read_file(part) for part in paths]
    total = _number(parts[0], "split.tensors.count")
    for number, part in enumerate(parts):
        if [_number(part, f"split.{key}") for key in ("no", "count", "tensors.count")] != [number, count, total]:
            raise ValueError(f"{paths[number]} is not part {number + 1} of this model's {count}")
    tensors = [tensor for part in parts for tensor in part.tensors]
    distinct = len({tensor.name for tensor in tensors})
    if distinct != len(tensors) or total not in (None, distinct):
        raise ValueError(f"the parts of {path} must hold {total} tensors once each, got {distinct} in {len(tensors)}")
    parts[0].tensors = tensors
    return parts[0]


def _read_file(path: str | os.PathLike[str]) -> Any:
    gguf = _gguf()
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            gguf_header.check(data, gguf.GGML_QUANT_SIZES)
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be read as GGUF: {error}") from None


def _number(reader: Any, key: str) -> int | None:
    field = reader.get_field(key)
    return None if field is None else int(field.parts[-1][0])


def from_gguf(
    tensor: Any, *, device: Any = None, block: int | EllipsisType | None = ..., rotate: bool = False
) -> Int8Weight | PackedWeight:
    """A gguf.ReaderTensor of [N, K] or [E, N, K] as a PackedWeight, which loses nothing and has the same size.

    A float tensor becomes an Int8Weight, and so does any given a `block` or `rotate`, as `pk.quantize` takes them.
    The block is then 32 by default, with which Q8_0, Q4_0 and Q5_0 lose nothing unless they are rotated.
    """
    gguf = _gguf()
    if not isinstance(tensor, gguf.ReaderTensor):
        raise TypeError(f"tensor must be a gguf.ReaderTensor, got {type(tensor).__name__}")
    stays_packed, block = block is ... and not rotate, 32 if block is ... else block
    check_block("block", block, optional=True)
    if not tensor.shape.dtype.isnative:
        raise ValueError(f"tensor {tensor.name!r} cannot be read from its file, as {gguf_header.BIG_ENDIAN}")
    kind, shape = tensor.tensor_type.name, [int(size) for size in reversed(tensor.shape)]
    if kind not in TYPES:
        raise ValueError(f"tensor {tensor.name!r} has type {kind}; the supported ones are {', '.join(TYPES)}")
    if len(shape) not in (2, 3):
        raise ValueError(f"tensor {tensor.name!r} must be a matrix, or experts' matrices, got shape {shape}")
    if tensor.data.nbytes != tensor.n_bytes:
        raise ValueError(f"tensor {tensor.name!r} is cut off: it has {tensor.data.nbytes} of {tensor.n_bytes} bytes")

    if kind in _FLOATS:
        decoded = numpy.array(gguf.quants.dequantize(tensor.data, tensor.tensor_type), dtype=numpy.float32)
        return quantize(torch.from_numpy(decoded).view(shape).to(device), block=block, rotate=rotate)
    weight = packed(tensor.data, kind, device)
    if stays_packed:
        return weight
    floats = weight.dequantize()
    if kind not in _LOSSLESS or block != 32 or rotate:
        return quantize(floats, block=block, rotate=rotate)
    scales = weight.scales.view(torch.float16).float()
    values = (floats.unflatten(-1, (-1, 32)) / scales[..., None]).nan_to_num(0).round().to(torch.int8)
    return Int8Weight(values.flatten(-2), by_block(scales), shape[-1], 32)


def packed(data: numpy.ndarray, kind: str, device: Any = None) -> PackedWeight:
    """From a file's bytes [..., N, bytes]. It goes a slab at a time, so it takes little more than the result."""
    block, rows = packing.TYPES[kind], data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    blocks = rows.shape[1] // block.bytes
    widths = blocks * block.elements * block.bits // 8, blocks * len(block.header)
    values, scales = (torch.empty(*data.shape[:-1], width, dtype=torch.uint8, device=device) for width in widths)
    weight = PackedWeight(values, scales, blocks * block.elements, kind)
    check_weight(weight)
    is_wide, slab = values.new_zeros((), dtype=torch.bool), max(_SLAB_ELEMENTS // weight.in_features, 1)
    for first in range(0, 0 if values.is_meta else len(rows), slab):
        parts = packing.repacked(torch.tensor(rows[first : first + slab], device=values.device), block)
        for whole, part in zip((values, scales), parts, strict=True):
            whole.view(len(rows), -1)[first : first + slab] = part
        is_wide |= packing.may_exceed_fp16(parts[1], block)
    return replace(weight, is_wide=not values.is_meta and bool(is_wide))
