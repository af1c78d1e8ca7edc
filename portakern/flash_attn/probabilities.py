"""What `return_attn_probs` gives with dropout. Values that are one-hot make attention's output its weights."""

from __future__ import annotations

from typing import Any

import torch

from portakern.flash_attn import places
from portakern.ops.attention import attention

_KEYS_AT_ONCE = 128


@torch.no_grad()
def signed_weights(q: Any, k: Any, dropout_p: float, **options: Any) -> torch.Tensor:
    """[sequences, H, most queries, most keys]: the softmax, negative where the next draw of dropout drops it."""
    if options.get("block_table") is not None:
        raise NotImplementedError("return_attn_probs with dropout_p cannot go with block_table")
    positions, is_packed = torch.arange(k.shape[-3], device=k.device), q.dim() == 3
    queries, keys = q.shape[-3], k.shape[-3]
    if is_packed:
        queries, keys = (max(options[f"cu_seqlens_{x}"].diff().tolist(), default=0) for x in "qk")
        positions = places.of_tokens(options["cu_seqlens_k"], len(k))[1]

    def part(first: int) -> torch.Tensor:
        one_hot = positions[:, None, None] == torch.arange(first, first + _KEYS_AT_ONCE, device=k.device)
        v = one_hot.to(k.dtype).expand(*k.shape[:-1], -1)
        with torch.random.fork_rng([q.device] if q.is_cuda else []):
            survivors = attention(q, k, v, **options, dropout_p=dropout_p)
        weights = attention(q, k, v, **options)
        return weights.where(survivors != 0, -weights)

    weights = torch.cat([part(first) for first in range(0, max(keys, 1), _KEYS_AT_ONCE)], -1)[..., :keys]
    if is_packed:
        sequences, rows, exists = places.of_tokens(options["cu_seqlens_q"], len(q))
        padded = weights.new_zeros(len(options["cu_seqlens_q"]) - 1, queries, *weights.shape[1:])
        weights = padded.index_put((sequences[exists], rows[exists]), weights[exists])
    return weights.transpose(1, 2)
