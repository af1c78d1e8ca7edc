"""Attention in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from portakern import arrays
from portakern.ops import checks


@arrays.accepted
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: Any = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Any = None,
    block_table: Any = None,
    return_lse: bool = False,
) -> Any:
    later = (window, mask, softcap or None, sinks, alibi_slopes, dropout_p or None, cu_seqlens_q, kv_lens, block_table)
    checks.not_implemented("attention", options=any(option is not None for option in later))
    (_, queries, heads, head_size), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // max(k.shape[2], 1), dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (head_size**-0.5 if scale is None else scale)
    if causal:
        position = torch.arange(queries, device=q.device) + (0 if causal == "top_left" else keys - queries)
        scores = scores.masked_fill(torch.arange(keys, device=q.device) > position[:, None], -torch.inf)

    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1).masked_fill(sees_nothing, 0), v)
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return (out, lse) if return_lse else out
