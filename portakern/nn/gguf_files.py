"""Weights from GGUF files. The gguf package reads and decodes them."""

from __future__ import annotations

import os
from typing import Any

import numpy
import torch

from portakern.errors import ToolchainError
from portakern.ops.int8.weight import Int8Weight, by_block, check_block, quantize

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
    """gguf.GGUFReader(path), but a file that is cut off gives a ValueError that names the tensor."""
    gguf, size = _gguf(), os.path.getsize(path)

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            for field in fields:
                _, _, _, dimensions, kind, offset = field.parts
                elements, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind[0])]
                end = int(start) + int(offset[0]) + int(numpy.prod(dimensions)) * length // elements
                if end > size:
                    raise ValueError(f"it is cut off: tensor {field.name!r} ends at byte {end}, and the file at {size}")
            super()._build_tensors(start, fields)

    try:
        return Reader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be read as GGUF: {error}") from None


def from_gguf(tensor: Any, *, device: Any = None, block: int | None = 32, rotate: bool = False) -> Int8Weight:
    """A gguf.ReaderTensor as an int8 weight. Q8_0, Q4_0 and Q5_0 lose nothing with block=32 and no rotation."""
    gguf = _gguf()
    if not isinstance(tensor, gguf.ReaderTensor):
        raise TypeError(f"tensor must be a gguf.ReaderTensor, got {type(tensor).__name__}")
    check_block("block", block, optional=True)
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
