"""The rows that one round of kernels works on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Chunk:
    """As in kernels/linear_loss/chunk.h."""

    count: torch.Tensor | None
    first: int
    size: int

    def fields(self) -> dict[str, Any]:
        return vars(self)
