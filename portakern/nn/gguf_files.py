"""Weights from GGUF files. The gguf package reads and decodes them."""

from __future__ import annotations

import mmap
import os
import re
from typing import Any

import numpy
import torch

from portakern.nn import gguf_header
from portakern.ops.int8.weight import by_block, check_block, quantize
from portakern.runtime.errors import ToolchainError
from portakern.weights import Int8Weight

# A block of these is 32 small integers after one fp16 scale, which is an Int8Weight's own form.
_LOSSLESS = ("Q8_0", "Q4_0", "Q5_0")
TYPES = (*_LOSSLESS, "Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "F16", "BF16", "F32")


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


def from_gguf(tensor: Any, *, device: Any = None, block: int | None = 32, rotate: bool = False) -> Int8Weight:
    """A gguf.ReaderTensor as an int8 weight. Q8_0, Q4_0 and Q5_0 lose nothing with block=32 and no rotation."""
    gguf = _gguf()
    if not isinstance(tensor, gguf.ReaderTensor):
        raise TypeError(f"tensor must be a gguf.ReaderTensor, got {type(tensor).__name__}")
    check_block("block", block, optional=True)
    if not tensor.shape.dtype.isnative:
        raise ValueError(f"tensor {tensor.name!r} cannot be read from its file, as {gguf_header.BIG_ENDIAN}")
    kind, shape = tensor.tensor_type.name, [int(size) for size in reversed(tensor.shape)]
    if kind not in TYPES:
        raise ValueError(f"tensor {tensor.name!r} has type {kind}; the supported ones are {', '.join(TYPES)}")
    if len(shape) != 2:
        raise ValueError(f"tensor {tensor.name!r} must be a matrix, got shape {shape}")
    if tensor.data.nbytes != tensor.n_bytes:
        raise ValueError(f"tensor {tensor.name!r} is cut off: it has {tensor.data.nbytes} of {tensor.n_bytes} bytes")

    decoded = numpy.array(gguf.quants.dequantize(tensor.data, tensor.tensor_type), dtype=numpy.float32)
    floats = torch.from_numpy(decoded).view(shape).to(device)
    if kind not in _LOSSLESS or block != 32 or rotate:
        return quantize(floats, block=block, rotate=rotate)
    block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    stored = numpy.array(tensor.data.reshape(-1, block_bytes)[:, :2]).view("<f2").astype(numpy.float32)
    scales = torch.from_numpy(stored).view(shape[0], shape[1] // 32).to(device)
    values = (floats.unflatten(1, (-1, 32)) / scales[..., None]).nan_to_num(0).round().to(torch.int8)
    return Int8Weight(values.flatten(1), by_block(scales), shape[1], 32)
