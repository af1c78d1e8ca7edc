"""Attention in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portakern.reference.dropout import kept
from portakern.runtime import arrays


class _Scoring(NamedTuple):
    scale: float
    softcap: float | None
    top_left: bool
    left: int | None
    right: int | None
    dropout_p: float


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
    deterministic: bool = False,
    key_spans: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    k, v = _true(k, k_scale, q.dtype), _true(v, v_scale, q.dtype)
    left, right = (None if side == -1 else side for side in ((None, None) if window is None else window))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    options = _Scoring(scale, softcap, causal == "top_left", left, 0 if causal else right, dropout_p)
    seed = torch.randint(2**32, (2,), device=q.device) if dropout_p else None
    working = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    # Rows that belong to no sequence see no key.
    lse = (
        q.new_full(q.shape[:-1], -torch.inf, dtype=working)
        if sinks is None
        else sinks.to(working).expand(q.shape[:-1]).clone()
    )
    sequences = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1

    for n in range(sequences):
        rows, key_rows = (n if cu is None else slice(*cu[n : n + 2].tolist()) for cu in (cu_seqlens_q, cu_seqlens_k))
        count = None if kv_lens is None else max(int(kv_lens[n]), 0)
        if block_table is None:
            keys, values = k[key_rows][:count], v[key_rows][:count]
        else:
            keys, values = (cache[block_table[n].clamp(0, len(cache) - 1)].flatten(0, 1)[:count] for cache in (k, v))
        shape = (q.shape[-2], len(q[rows]), len(keys))
        own_mask = (
            None
            if mask is None
            else mask[(None,) * (4 - mask.dim())].expand(sequences, -1, -1, -1)[n, ..., : len(keys)]
        )
        if key_spans is not None:
            own_mask = _within(own_mask, key_spans.expand(sequences, q.shape[1], 2)[n], len(keys))
        slopes = None if alibi_slopes is None else alibi_slopes.expand(sequences, -1)[n]
        survivors = None if seed is None else kept(seed, n, shape, dropout_p)
        out[rows], lse[rows] = _one_sequence(q[rows], keys, values, options, own_mask, sinks, slopes, survivors)
        if count is not None and count > len(keys):  # tokens were lost for want of room
            out[rows], lse[rows] = out[rows] * torch.nan, lse[rows] * torch.nan
    return (out, lse.mT) if return_lse else out


def _within(mask: torch.Tensor | None, spans: torch.Tensor, keys: int) -> torch.Tensor:
    key = torch.arange(keys, device=spans.device)
    inside = (key >= spans[:, :1]) & (key < spans[:, 1:])
    return inside if mask is None else mask & inside if mask.dtype == torch.bool else mask.where(inside, -torch.inf)


def _true(cache: torch.Tensor, scale: Any, dtype: torch.dtype) -> torch.Tensor:
    if scale is None:
        return cache.to(dtype) if cache.itemsize == 1 else cache
    wide = torch.promote_types(dtype, torch.float32)
    return (cache.to(wide) * torch.as_tensor(scale, dtype=wide, device=cache.device)[..., None]).to(dtype)


def _one_sequence(q: Any, k: Any, v: Any, options: _Scoring, mask: Any, sinks: Any, slopes: Any, survivors: Any) -> Any:
    (queries, heads, _), keys = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // max(k.shape[1], 1), dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)

    positions = torch.arange(queries, device=q.device) + (0 if options.top_left else keys - queries)
    ahead = torch.arange(keys, device=q.device) - positions[:, None]
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(q.dtype)
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    for bound, distance in ((options.left, -ahead), (options.right, ahead)):
        if bound is not None:
            scores = scores.masked_fill(distance > min(bound, queries + keys), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, queries, 1)], -1)

    weights, lse = softmax_and_lse(scores)
    weights = weights[..., :keys]
    if survivors is not None:
        weights = weights * survivors / (1 - options.dropout_p or 1)
    return torch.einsum("hij,jhd->ihd", weights, v), lse.T


def softmax_and_lse(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A row that is all -inf gives zeros, and zero gradients."""
    sees_nothing = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(sees_nothing, 0)
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    top = wide.detach().amax(-1, keepdim=True) if wide.shape[-1] else 0  # logsumexp's own gradient fails at huge scores
    lse = (wide - top).logsumexp(-1, keepdim=True) + top
    return scores.softmax(-1).masked_fill(sees_nothing, 0), lse.masked_fill(sees_nothing, -torch.inf)[..., 0]


@arrays.accepted
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    causal: bool | str = "top_left" if is_causal else False
    if type(attn_mask).__name__ == "CausalBias":
        causal, attn_mask = "top_left" if attn_mask.variant.name == "UPPER_LEFT" else "bottom_right", None
    if enable_gqa and query.dim() > 2:
        key, value = (x.repeat_interleave(query.shape[-3] // max(x.shape[-3], 1), -3) for x in (key, value))
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])

    def folded(x: torch.Tensor, *sides: int) -> torch.Tensor:
        """As [B, H, ...]."""
        return x.expand(*leading, *sides).reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), *sides)

    q, k, v = (folded(x, *x.shape[-2:]).transpose(1, 2) for x in (query, key, value))
    mask = None if attn_mask is None else folded(attn_mask, q.shape[1], k.shape[1])
    out = attention(q, k, v, causal=causal, scale=scale, mask=mask, dropout_p=dropout_p).transpose(1, 2)
    return out.reshape(*leading, *out.shape[2:])


@arrays.accepted
def merge_attention(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    weights, lse = softmax_and_lse(torch.stack(list(lses), -1))
    weights = weights.transpose(-2, -3)[..., None, :].to(outs[0].dtype)
    return (torch.stack(list(outs), -1).where(weights != 0, 0) * weights).sum(-1), lse
