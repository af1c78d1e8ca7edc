"""What the mask builder hands to the attention function in place of a T x T mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

_NOT_A_TENSOR = (
    "this model computes with its attention mask itself, and attn_implementation='portakern' builds none: "
    "load it with attn_implementation='sdpa' or 'eager'"
)


@dataclass(frozen=True, eq=False)
class Visibility:
    """Which keys each query sees, in `pk.attention`'s terms."""

    shape: tuple[int, int, int, int]  # of the mask that this stands for: [B, 1, Tq, Tk]
    causal: bool
    window: tuple[int, int] | None
    used_keys: int  # those after them are a static cache's free places
    key_counts: torch.Tensor | None = None  # [B]: the same, where only the device knows it
    mask: torch.Tensor | None = None  # bool: [B, 1, 1, used keys] for padding, or whole for a pattern with no name
    offsets: torch.Tensor | None = None  # of packed sequences, in the batch's rows laid end to end

    ndim = 4  # which tells Transformers that a mask is finished

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name!r}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)
