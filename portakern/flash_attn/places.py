"""Where a packed batch's tokens belong."""

from __future__ import annotations

import torch


def of_tokens(offsets: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's sequence, its place in that, and whether it is in one at all."""
    tokens = torch.arange(total, device=offsets.device)
    sequences = (torch.searchsorted(offsets.long().contiguous(), tokens, right=True) - 1).clamp(0, len(offsets) - 2)
    return sequences, tokens - offsets[sequences], (tokens >= offsets[0]) & (tokens < offsets[-1])
