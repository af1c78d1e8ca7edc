"""What the ops share on their way to a launch: plans by their arguments' shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from portakern import arguments

Plan = Callable[..., Any]

_MOST_PLANS = 4096  # a server sees ever new lengths


class Plans(dict[Hashable, Plan]):
    """Arguments that have a plan were checked when it was made."""

    def add(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[key] = plan
        return plan


def layout_of(tensor: torch.Tensor | None) -> Hashable:
    """All that a plan may assume of a tensor."""
    if tensor is None:
        return None
    try:
        return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % arguments.VECTOR_BYTES
    except RuntimeError:  # it is sparse or nested, which the checks will say when they find no plan
        return object()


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
        self._copies = not all(arguments.is_source(view(tensor)) for tensor in tensors)

    def viewed(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [as_source(self._view(tensor)) for tensor in tensors]

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.viewed(*tensors) if self._copies else tensors


def present(*tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two_from(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
