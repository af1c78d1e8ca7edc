"""Puts tensors into the form that kernels load."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from portakern import arguments
from portakern.ops.sizes import round_up


def as_source(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if rings can load from it, or else a copy with its rows aligned and padded with zeros.

    A product reads each operand many times, so one copy costs less than narrow loads in its main loop would.
    """
    if arguments.is_source(tensor):
        return tensor
    cols = tensor.shape[-1]
    padded = tensor.new_zeros((*tensor.shape[:-1], round_up(cols, arguments.VECTOR_BYTES // tensor.itemsize)))
    padded[..., :cols] = tensor
    return padded


class Sources:
    """Tensors that rings load through a view. Given others laid out as these were, it gives what to launch with."""

    def __init__(self, view: Callable[[torch.Tensor], torch.Tensor], *tensors: torch.Tensor) -> None:
        self._view = view
        self.copies = not all(arguments.is_source(view(tensor)) for tensor in tensors)

    def viewed(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [as_source(self._view(tensor)) for tensor in tensors]

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.viewed(*tensors) if self.copies else tensors


def present(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
