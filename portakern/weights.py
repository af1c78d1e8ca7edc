"""A quantised weight matrix, as the ops and their reference both take it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True, eq=False)
class Int8Weight:
    """An [N, K] matrix as int8 and scales. `pk.quantize` and `pk.from_gguf` make one."""

    values: torch.Tensor  # int8 [N, K padded with zeros to a multiple of 16, or of 128 before it was rotated]
    scales: torch.Tensor  # fp32 [N, blocks]
    in_features: int
    block: int | None = None  # of K elements that share a scale; None for the whole row
    rotated: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.in_features

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int) -> Int8Weight:
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def dequantize(self) -> torch.Tensor:
        """fp32 [N, K], unrotated."""
        return torch.ops.portakern.dequantize(self.values, self.scales, self.block or 0, self.rotated, self.in_features)
