"""Which weights attention's dropout keeps. kernels/attention/scoring.h has the same hash."""

from __future__ import annotations

import torch

_WORD = 2**32 - 1


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = x & _WORD
    x = ((x ^ x >> 16) * 0x85EBCA6B) & _WORD
    x = ((x ^ x >> 13) * 0xC2B2AE35) & _WORD
    return x ^ x >> 16


def kept(seed: torch.Tensor, sequence: int, shape: tuple[int, ...], dropout_p: float) -> torch.Tensor:
    """For one sequence's [H, Tq, Tk] weights."""
    heads, queries, keys = (torch.arange(size, device=seed.device) for size in shape)
    of_query, of_key = _mix(_mix(seed + sequence)[:, None] + heads)[..., None]
    drawn = ((_mix(of_query ^ queries) | 1)[:, :, None] * (_mix(of_key ^ keys) | 1)[:, None, :]) & _WORD
    return drawn >= min(round(dropout_p * 2**32), _WORD)
