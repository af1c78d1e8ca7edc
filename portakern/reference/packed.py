"""What a packed weight's bits stand for, in plain PyTorch."""

from __future__ import annotations

import torch

from portakern.weights import PackedWeight, packing

_ZEROS = {"Q4_0": 8, "Q5_0": 16, "Q3_K": 4, "Q6_K": 32}
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TABLES = {"IQ4_NL": _NON_LINEAR, "IQ4_XS": _NON_LINEAR, "MXFP4": (*_FP4, *(-x for x in _FP4))}


def dequantized(weight: PackedWeight) -> torch.Tensor:
    """In fp64, which holds every value exactly."""
    kind, depth = packing.TYPES[weight.kind], weight.in_features
    parts = weight.values.split([depth * field.bits // 8 for field in kind.fields], -1)
    codes = packing.spread(parts[0], kind.fields[0].bits)
    if len(parts) > 1:
        codes = codes | packing.spread(parts[1], kind.fields[1].bits) << kind.fields[0].bits
    if weight.kind in _TABLES:
        values = torch.tensor(_TABLES[weight.kind], dtype=torch.float64, device=codes.device)[codes.long()]
    else:
        values = codes.view(torch.int8).double() - _ZEROS.get(weight.kind, 0)
    blocks = depth // kind.elements
    scales, offsets = _scales(weight.kind, weight.scales.unflatten(-1, (blocks, len(kind.header))))
    runs = values.unflatten(-1, (blocks, scales.shape[-1], kind.elements // scales.shape[-1]))
    return (runs * scales[..., None] + offsets[..., None]).flatten(-3)


def _scales(kind: str, header: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and offsets of each block's equal parts."""

    def half(at: int) -> torch.Tensor:
        return header[..., at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).double()

    def fields(start: int, end: int, bits: int, span: int) -> torch.Tensor:
        return packing.spread(header[..., start:end], bits, span).double()

    none = header.new_zeros(1, dtype=torch.float64)
    if kind == "MXFP4":
        return 2.0 ** (header.double() - 127), none
    if kind == "Q2_K":
        return half(0) * (header[..., 4:] & 15), -half(2) * (header[..., 4:] >> 4)
    if kind == "Q3_K":
        return half(12) * (fields(0, 8, 4, 8) + 16 * fields(8, 12, 2, 4) - 32), none
    if kind in ("Q4_K", "Q5_K"):
        a, b, c = header[..., 4:].split(4, -1)
        scales, offsets = torch.cat([a & 63, c & 15 | a >> 6 << 4], -1), torch.cat([b & 63, c >> 4 | b >> 6 << 4], -1)
        return half(0) * scales, -half(2) * offsets
    if kind == "Q6_K":
        return half(16) * header[..., :16].view(torch.int8), none
    if kind == "IQ4_XS":
        return half(0) * (fields(4, 8, 4, 1) + 16 * fields(2, 4, 2, 1) - 32), none
    return half(0), half(2) if kind in ("Q4_1", "Q5_1") else none
