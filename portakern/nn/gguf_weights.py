"""Weights from the tensors of GGUF files."""

from __future__ import annotations

import math
from dataclasses import replace
from types import EllipsisType
from typing import Any

import numpy
import torch

from portakern.nn import gguf_header
from portakern.nn.gguf_files import gguf_package
from portakern.ops.int8.weight import by_block, check_block, check_weight, quantize
from portakern.weights import Int8Weight, PackedWeight, packing

# A block of these is 32 small integers after one fp16 scale, which is an Int8Weight's own form.
_LOSSLESS = ("Q8_0", "Q4_0", "Q5_0")
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
TYPES = (*packing.TYPES, *FLOATS)
SLAB_ELEMENTS = 2**24


def from_gguf(
    tensor: Any, *, device: Any = None, block: int | EllipsisType | None = ..., rotate: bool = False
) -> Int8Weight | PackedWeight:
    """A gguf.ReaderTensor of [N, K] or [E, N, K] as a PackedWeight, which loses nothing and has the same size.

    A float tensor becomes an Int8Weight, and so does any given a `block` or `rotate`, as `pk.quantize` takes them.
    The block is then 32 by default, with which Q8_0, Q4_0 and Q5_0 lose nothing unless they are rotated.
    """
    gguf = gguf_package()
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

    if kind in FLOATS:
        floats = decoded(tensor.data.view(numpy.uint8), kind, torch.float32, device)
        return quantize(floats, block=block, rotate=rotate)
    weight = packed(tensor.data, kind, device)
    if stays_packed:
        return weight
    floats = weight.dequantize()
    if kind not in _LOSSLESS or block != 32 or rotate:
        return quantize(floats, block=block, rotate=rotate)
    scales = weight.scales.view(torch.float16).float()
    values = (floats.unflatten(-1, (-1, 32)) / scales[..., None]).nan_to_num(0).round().to(torch.int8)
    return Int8Weight(values.flatten(-2), by_block(scales), shape[-1], 32)


def packed(data: numpy.ndarray, kind: str, device: Any = None, slab_elements: int = SLAB_ELEMENTS) -> PackedWeight:
    """From a file's bytes [..., N, bytes]. It goes a slab at a time, so it takes little more than the result."""
    block, rows = packing.TYPES[kind], data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    blocks = rows.shape[1] // block.bytes
    widths = block.widths(blocks * block.elements)
    values, scales = (torch.empty(*data.shape[:-1], width, dtype=torch.uint8, device=device) for width in widths)
    weight = PackedWeight(values, scales, blocks * block.elements, kind)
    check_weight(weight)
    is_wide, slab = values.new_zeros((), dtype=torch.bool), max(slab_elements // weight.in_features, 1)
    for first in range(0, 0 if values.is_meta else len(rows), slab):
        parts = packing.repacked(torch.tensor(rows[first : first + slab], device=values.device), block)
        for whole, part in zip((values, scales), parts, strict=True):
            whole.view(len(rows), -1)[first : first + slab] = part
        is_wide |= packing.may_exceed_fp16(parts[1], block)
    return replace(weight, is_wide=not values.is_meta and bool(is_wide))


def decoded(data: numpy.ndarray, kind: str, dtype: torch.dtype, device: Any = None) -> torch.Tensor:
    """As `packed`, but to floats. Raises NotImplementedError for a type that the gguf package cannot decode."""
    gguf, rows = gguf_package(), data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    elements, length = gguf.GGML_QUANT_SIZES[number := gguf.GGMLQuantizationType[kind]]
    floats = torch.empty(len(rows), rows.shape[1] // length * elements, dtype=dtype, device=device)
    slab = max(SLAB_ELEMENTS // max(floats.shape[1], 1), 1)
    for first in range(0, len(rows) if floats.numel() else 0, slab):
        stored = numpy.array(rows[first : first + slab])
        part = torch.from_numpy(stored if kind in FLOATS else gguf.quants.dequantize(stored, number))
        floats[first : first + slab] = part.view(FLOATS.get(kind, part.dtype)).to(dtype)
    return floats.view(*data.shape[:-1], floats.shape[1])
