"""GGUF's types of block, and how their bits are put in the order that kernels/lib/weights.h loads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

_WORD_BYTES = 4
_LARGEST_EXPONENT_IN_FP16 = 127 + 13  # of MXFP4, whose codes reach 6


class Field(NamedTuple):
    """A part of each code. Each `span` bytes have their lowest bits filled first, then the next, and so on."""

    start: int  # in a block's bytes
    bits: int
    span: int


class BlockType(NamedTuple):
    number: int  # in GGUF files, and in our checkpoints
    elements: int
    header: range  # the bytes of its scales
    fields: tuple[Field, ...]  # the low part first
    halves: Mapping[int, int]  # where each fp16 lies in a repacked header, and the most that it is multiplied by

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)

    @property
    def bytes(self) -> int:
        return len(self.header) + self.elements * self.bits // 8

    def widths(self, depth: int) -> tuple[int, int]:
        """The bytes in a row of a PackedWeight's values, and of its scales."""
        return depth * self.bits // 8, depth // self.elements * len(self.header)


TYPES = {
    "Q4_0": BlockType(2, 32, range(2), (Field(2, 4, 16),), {0: 8}),
    "Q4_1": BlockType(3, 32, range(4), (Field(4, 4, 16),), {0: 15, 2: 1}),
    "Q5_0": BlockType(6, 32, range(2), (Field(6, 4, 16), Field(2, 1, 1)), {0: 16}),
    "Q5_1": BlockType(7, 32, range(4), (Field(8, 4, 16), Field(4, 1, 1)), {0: 31, 2: 1}),
    "Q8_0": BlockType(8, 32, range(2), (Field(2, 8, 32),), {0: 128}),
    "Q2_K": BlockType(10, 256, range(-4, 16), (Field(16, 2, 32),), {0: 45, 2: 15}),
    "Q3_K": BlockType(11, 256, range(96, 110), (Field(32, 2, 32), Field(0, 1, 32)), {12: 128}),
    "Q4_K": BlockType(12, 256, range(16), (Field(16, 4, 32),), {0: 945, 2: 63}),
    "Q5_K": BlockType(13, 256, range(16), (Field(48, 4, 32), Field(16, 1, 32)), {0: 1953, 2: 63}),
    "Q6_K": BlockType(14, 256, range(192, 210), (Field(0, 4, 64), Field(128, 2, 32)), {16: 4096}),
    "IQ4_NL": BlockType(20, 32, range(2), (Field(2, 4, 16),), {0: 127}),
    "IQ4_XS": BlockType(23, 256, range(8), (Field(8, 4, 16),), {0: 4064}),
    "MXFP4": BlockType(39, 32, range(1), (Field(1, 4, 16),), {}),
}


def spread(packed: torch.Tensor, bits: int, span: int = _WORD_BYTES) -> torch.Tensor:
    """A byte for each field along the last dimension."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(-1, (packed.shape[-1] // span, 1, span)) >> shifts & 2**bits - 1).flatten(-3)


def _gathered(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `spread`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
    words = codes.unflatten(-1, (codes.shape[-1] * bits // 32, 8 // bits, _WORD_BYTES))
    return (words << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def repacked(rows: torch.Tensor, kind: BlockType) -> tuple[torch.Tensor, torch.Tensor]:
    """A PackedWeight's values and scales, from rows of a file's bytes. They have the same bits in another order."""
    blocks = rows.unflatten(-1, (rows.shape[-1] // kind.bytes, kind.bytes))
    parts = [
        _gathered(spread(blocks[..., start : start + kind.elements * bits // 8], bits, span).flatten(-2), bits)
        for start, bits, span in kind.fields
    ]
    return torch.cat(parts, -1), blocks[..., list(kind.header)].flatten(-2)


def may_exceed_fp16(scales: torch.Tensor, kind: BlockType) -> torch.Tensor:
    """Whether blocks with those repacked headers could hold such an element."""
    if not kind.halves:
        return (scales > _LARGEST_EXPONENT_IN_FP16).any()
    halves = scales.view(-1, len(kind.header)).view(torch.float16)
    largest = torch.stack([halves[:, at // 2].float().abs() * most for at, most in kind.halves.items()]).sum(0)
    return (largest > torch.finfo(torch.float16).max).any()
