"""Works out the run of keys that each query sees, for patterns that are neither plain nor windowed."""

from __future__ import annotations

import torch


def in_chunks(positions: torch.Tensor, size: int, left_padding: torch.Tensor) -> torch.Tensor:
    """[B, Tq, 2], in positions. Chunks count from each row's first real token."""
    begins = positions - (positions - left_padding[:, None]) % size
    return torch.stack([begins, (positions + 1).expand_as(begins)], -1)


def of_sequences(of_queries: torch.Tensor, of_keys: torch.Tensor) -> torch.Tensor:
    """[B, Tq, 2], given each token's sequence number, which never falls along a row."""
    of_queries, of_keys = of_queries.contiguous(), of_keys.contiguous()
    return torch.stack([torch.searchsorted(of_keys, of_queries, right=right) for right in (False, True)], -1)


def overlap(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    if first is None:
        return second
    return torch.stack([first[..., 0].maximum(second[..., 0]), first[..., 1].minimum(second[..., 1])], -1)


def of_blocks(blocks: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor | None:
    """[B, T, 2]: from the first real token of each token's block to its last, itself included.

    A negative number is no block. None if a block has another real token in it, which takes a wait for the device.
    """
    (ends, is_whole), (flipped, is_whole_too) = _ends(blocks, is_real), _ends(blocks.flip(1), is_real.flip(1))
    return torch.stack([blocks.shape[1] - flipped.flip(1), ends], -1) if (is_whole & is_whole_too).all() else None


def _ends(blocks: torch.Tensor, is_real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A block is whole if as many real tokens lie between a token and its end as belong to it."""
    places = torch.arange(blocks.shape[1], device=blocks.device)
    numbers, order = blocks.sort(dim=1, stable=True)
    real_in_order = is_real.gather(1, order).cumsum(1)
    through_block = real_in_order.gather(1, torch.searchsorted(numbers, blocks.contiguous(), right=True) - 1)
    later = (through_block - real_in_order.gather(1, order.argsort(1))) * (blocks >= 0)
    last = order.gather(1, torch.searchsorted(real_in_order, through_block)).where(later > 0, places)
    real = is_real.cumsum(1)
    return last + 1, real.gather(1, last) - real == later
