"""Attention with the signature and conventions of torch's scaled_dot_product_attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.attention.api import attention
from portakern.runtime import arrays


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
    """A drop-in for torch's: [..., H, T, D] tensors whose leading dimensions broadcast, and top-left causal masks."""
    if checks.has_arrays(query, key, value, attn_mask):
        return arrays.call_with_tensors(scaled_dot_product_attention, **locals())
    mask = attn_mask
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dense(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have shape [..., T, D], got {list(tensor.shape)}")
    causal: bool | str = "top_left" if is_causal else False
    if type(mask).__name__ == "CausalBias":  # torch.nn.attention.bias, which is slow to import
        causal, mask = "top_left" if mask.variant.name == "UPPER_LEFT" else "bottom_right", None
    if mask is not None:
        checks.dense("attn_mask", mask)
    if _is_usual(query, key, value, enable_gqa):
        if mask is not None:
            checks.broadcasts("attn_mask", mask, (*query.shape[:3], key.shape[2]), "[..., H, Tq, Tk]")
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return attention(q, k, v, causal=causal, scale=scale, mask=mask, dropout_p=dropout_p).transpose(1, 2)

    query, key, value = autocast.factors(query, key, value)  # a cast after broadcasting would copy the repeats
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    heads, kv_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        shapes = [list(tensor.shape) for tensor in (query, key, value)]
        raise ValueError(f"the batch dimensions of query, key and value must broadcast, got shapes {shapes}") from None

    def folded(tensor: torch.Tensor, heads: int) -> torch.Tensor:
        if 1 < tensor.shape[-3] < heads:  # keys and values that differ in their head counts
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        return _with_one_batch(tensor.expand(*batch, heads, -1, -1))

    if mask is not None:
        checks.broadcasts("attn_mask", mask, (*batch, heads, q.shape[-2], k.shape[-2]), "[..., H, Tq, Tk]")
        if len(batch) > 1:
            mask = _with_rank(mask, q.dim())
            mask = mask.flatten(0, -4) if math.prod(mask.shape[:-3]) == 1 else folded(mask, mask.shape[-3])
    q, k, v = (folded(tensor, count).transpose(1, 2) for tensor, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    out = attention(q, k, v, causal=causal, scale=scale, mask=mask, dropout_p=dropout_p).transpose(1, 2)
    return out.unflatten(0, batch) if rank > 4 else out[(0,) * (4 - rank)]


def _is_usual(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    """Whether nothing broadcasts. Working that out in full takes longer than the launch."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (enable_gqa and k[1] != 0 and q[1] % k[1] == 0)


def _with_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def _with_one_batch(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() > 4 and isinstance(tensor.numel(), torch.SymInt):  # as in a non-strict export
        # torch 2.11 gives merged dimensions the least of their strides, and then cannot prove which that is.
        return tensor.reshape(-1).view(math.prod(tensor.shape[:-3]), *tensor.shape[-3:])
    return tensor.flatten(0, -4)


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    heads = query if enable_gqa or query != 1 else max(key, value)
    for count in (key, value):
        if count not in (1, heads) and not (enable_gqa and count != 0 and heads % count == 0):
            wanted = f"divide {heads}" if enable_gqa else f"be {heads} or 1, unless enable_gqa=True"
            raise ValueError(f"the head counts of key and value must {wanted}, got {key} and {value}")
    return heads, key if key == value else math.lcm(key, value)
