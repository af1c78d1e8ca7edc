"""Quantised weights, as the ops and their reference both take them: a matrix [N, K], or experts' [E, N, K]."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch

_Weight = TypeVar("_Weight", bound="Weight")

_FEW_ROWS, _FEW_ELEMENTS, _MANY_ROWS = 8, 16384, 256
_FEW_ROWS_OF_EXPERT, _MANY_ROWS_OF_EXPERT = 4, 224  # on average
_NARROW = 1024  # layers with a smaller K have little to gain from rounding, and small models the most to lose


@dataclass(frozen=True, eq=False)
class Weight:
    values: torch.Tensor
    scales: torch.Tensor
    in_features: int

    @property
    def form(self) -> tuple[Any, ...]:
        """What the torch ops take after the two tensors: K, the block or 0, rotated, kind and is_wide."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.in_features

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self: _Weight, device: torch.device | str | int) -> _Weight:
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def select(self: _Weight, index: Any) -> _Weight:
        """Those experts, or those rows of a matrix."""
        return replace(self, values=self.values[index], scales=self.scales[index])

    def dequantize(self) -> torch.Tensor:
        """fp32, unrotated."""
        depth, block, rotated, kind, _ = self.form
        return torch.ops.portakern.dequantize(self.values, self.scales, block, rotated, depth, kind)


@dataclass(frozen=True, eq=False)
class Int8Weight(Weight):
    """int8 values [..., N, K], and fp32 scales [..., N, blocks]. `pk.quantize` makes one.

    K is padded with zeros to a multiple of 16, or of 128 before it was rotated.
    """

    block: int | None = None  # of K elements that share a scale; None for the whole row
    rotated: bool = False

    @property
    def form(self) -> tuple[Any, ...]:
        return self.in_features, self.block or 0, self.rotated, None, None


@dataclass(frozen=True, eq=False)
class PackedWeight(Weight):
    """A GGUF tensor's own bits, as rows of uint8: its codes, and its blocks' headers. `pk.from_gguf` makes one."""

    kind: str  # as in "Q4_K"
    is_wide: bool = False  # whether an element may be too large for fp16
    rotated: ClassVar[bool] = False

    @property
    def form(self) -> tuple[Any, ...]:
        return self.in_features, 0, False, self.kind, self.is_wide

    def default_mode(self, rows: int) -> str:
        """For that many rows in all. "block" is of 32, and with "row" the weight is rounded to rotated int8."""
        experts = self.shape[0] if len(self.shape) == 3 else 1
        if self.in_features < _NARROW:
            return "float"
        if rows > (_MANY_ROWS if experts == 1 else _MANY_ROWS_OF_EXPERT * experts):
            return "row"
        together = 1 if experts > 1 else 1 << max(rows - 1, 0).bit_length()
        return "block" if are_few(rows, experts) and together * self.in_features <= _FEW_ELEMENTS else "float"


def are_few(rows: int, experts: int) -> bool:
    """Whether so few rows meet each weight that the matrix unit would gain nothing."""
    return rows <= max(_FEW_ROWS, _FEW_ROWS_OF_EXPERT * experts)


def weight_of(
    values: Any, scales: Any, depth: int, block: int, rotated: bool, kind: str | None = None, is_wide: Any = None
) -> Int8Weight | PackedWeight:
    """From its tensors and its `form`."""
    if kind is None:
        return Int8Weight(values, scales, depth, block or None, rotated)
    return PackedWeight(values, scales, depth, kind, bool(is_wide))
