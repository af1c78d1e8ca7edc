"""What the mask builder hands to the attention function in place of a T x T mask."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from portakern.integrations.transformers import packing, spans
from portakern.integrations.transformers.stand_ins import StandIn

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
    blind: torch.Tensor | None = None  # bool [B, Tq]: the padding tokens that see no key
    last_packed: list[Any] | None = None  # what `packed_by` was given and found; None if the batch cannot be packed
    key_spans: torch.Tensor | None = None  # [B, Tq, 2]: for chunks and blocks

    ndim = 4  # which tells Transformers that a mask is finished

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> Visibility:
        return self

    def resized(self, queries: int, keys: int) -> Visibility:
        raise NotImplementedError(
            f"the mask is for {self.shape[2]} queries and {self.shape[3]} keys, but this layer has {queries} "
            f"and {keys}: load this model with attn_implementation='sdpa' or 'eager'"
        )

    def packed_by(self, positions: torch.Tensor) -> Visibility:
        """Layers share their positions, so only the first one looks at them."""
        assert self.last_packed is not None
        if not self.last_packed or self.last_packed[0] is not positions:
            self.last_packed[:] = positions, self._packed(packing.numbers_in(positions, self.shape[0]))
        return self if self.last_packed[1] is None else self.last_packed[1]

    def _packed(self, numbers: torch.Tensor | None) -> Visibility | None:
        if numbers is None:
            return None
        if packing.is_captured(numbers.device):
            own = spans.overlap(self.key_spans, spans.of_sequences(numbers, numbers))
            return replace(self, key_spans=own, last_packed=None)
        return replace(self, offsets=packing.offsets_of(numbers.diff() == 0), last_packed=None)

    def __eq__(self, other: Any) -> Any:
        """A model may look for the zeros of its mask."""
        return torch.eq(self, other) if isinstance(other, (int, float)) else NotImplemented  # type: ignore[call-overload]

    def __ne__(self, other: Any) -> Any:
        return ~(self == other) if isinstance(other, (int, float)) else NotImplemented

    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the mask has no {name!r}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(_NOT_A_TENSOR)


@dataclass(frozen=True, eq=False)
class Everything(StandIn, Visibility):
    """Every query sees every key.

    Other implementations get None for this, and guess from the layer whether it is causal. Layers with attention of
    their own take None too, so to them this is a mask of zeros.
    """

    dtype: torch.dtype = torch.float32
    device: Any = "cpu"

    def resized(self, queries: int, keys: int) -> Visibility:
        return Visibility((self.shape[0], 1, queries, keys), False, None, keys)

    def tensor(self) -> torch.Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
