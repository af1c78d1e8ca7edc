"""What the mask builder hands to the attention function in place of a T x T mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch


@dataclass(frozen=True, eq=False)
class Visibility:
    """Which keys each query sees, in `pk.attention`'s terms."""

    shape: tuple[int, int, int, int]  # of the mask that this stands for: [B, 1, Tq, Tk]
    causal: bool
    window: tuple[int, int] | None
    used_keys: int  # those after them are a static cache's free places
    key_counts: torch.Tensor | None = None  # [B]: the same, where only the device knows it
    padding: torch.Tensor | None = None  # bool [B, 1, 1, used keys]
    offsets: torch.Tensor | None = None  # of packed sequences, in the batch's rows laid end to end

    ndim = 4  # which tells Transformers that a mask is finished

    def dim(self) -> int:
        return self.ndim

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "this model computes with its attention mask itself, and attn_implementation='portakern' builds none: "
        "load it with attn_implementation='sdpa' or 'eager'"
    )
