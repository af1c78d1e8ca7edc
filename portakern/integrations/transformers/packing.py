"""Finds where the sequences of a packed batch start. They are numbered through the batch's rows laid end to end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Packing:
    """With a cache, Transformers does not tell the mask builder of sequences. Only the layers get the positions."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._positions: torch.Tensor | None = None
        self._offsets: torch.Tensor | None = None

    def offsets(self, positions: torch.Tensor) -> torch.Tensor | None:
        """None if no row holds several sequences. Layers share their positions, so only the first one waits."""
        if positions is not self._positions:
            self._positions, self._offsets = positions, self._found_in(positions)
        return self._offsets

    def starts(self, positions: torch.Tensor) -> torch.Tensor:
        """[B, T]. As for flash_attention_2, a sequence starts wherever the position is back at its least."""
        places = torch.arange(positions.shape[1], device=positions.device)
        starts = (positions == positions.amin(1, keepdim=True)) | (places == 0)
        return starts.expand(self._batch, -1)

    def _found_in(self, positions: torch.Tensor) -> torch.Tensor | None:
        if torch.compiler.is_compiling():
            return offsets_of(self.starts(positions))
        if positions.untyped_storage().device.type == "meta":  # as a fake tensor's is too
            return None
        offsets = offsets_of(self.starts(positions))
        return offsets if len(offsets) > self._batch + 1 else None


def starts_in_pattern(function: Callable[..., Any], batch: int, tokens: int, device: Any) -> torch.Tensor:
    """[B, T]. A sequence starts at each token that does not see the one before it."""
    rows, later = torch.arange(batch, device=device)[:, None], torch.arange(1, tokens, device=device)[None]
    continues = function(rows, rows.new_zeros(1, 1), later, later - 1).expand(batch, -1)
    return torch.nn.functional.pad(~continues, (1, 0), value=True)


def offsets_of(starts: torch.Tensor) -> torch.Tensor:
    """Counting the sequences waits for the device."""
    offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    torch._check(offsets.shape[0] >= 2)  # for torch.compile, which cannot know
    return offsets


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether a graph is being captured, so that nothing may wait for the device."""
    return not torch.compiler.is_compiling() and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def sequence_numbers(offsets: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """[B, T], for x of [B, T, ...]."""
    tokens = torch.arange(x.shape[0] * x.shape[1], dtype=offsets.dtype, device=x.device)
    return torch.searchsorted(offsets, tokens, right=True).view(x.shape[:2])


def kept_apart(mask: torch.Tensor | None, of_queries: torch.Tensor, of_keys: torch.Tensor) -> torch.Tensor:
    """The mask, with the keys of other sequences hidden too, given each token's sequence number."""
    together = of_queries[:, None, :, None] == of_keys[:, None, None]
    if mask is None:
        return together
    return mask & together if mask.dtype == torch.bool else mask.masked_fill(~together, -torch.inf)
