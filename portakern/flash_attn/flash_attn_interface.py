"""Attention over dense and packed batches, with q, k and v apart or stacked."""

from __future__ import annotations

from typing import Any

import torch

from portakern.flash_attn.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from portakern.flash_attn.options import scoring
from portakern.flash_attn.probabilities import signed_weights
from portakern.ops import checks
from portakern.ops.attention import attention
from portakern.runtime import arrays


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [B, Tq, H, D], and k and v are [B, Tk, Hkv, D]. With `return_attn_probs`: (out, lse, the weights)."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend((q, k, v), options, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, T, 3, H, D]."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(_unstacked("qkv", qkv, ("B", "T")), options, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [B, Tk, 2, Hkv, D]."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend((q, *_unstacked("kv", kv, ("B", "Tk"))), options, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """q is [total, H, D]. With `block_table`, k and v are [pages, page_size, Hkv, D]."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_offsets(cu_seqlens_q, cu_seqlens_k))
    if block_table is not None:
        options.update(cu_seqlens_k=None, kv_lens=cu_seqlens_k[1:] - cu_seqlens_k[:-1], block_table=block_table)
    return _attend((q, k, v), options, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [total, 3, H, D]."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_offsets(cu_seqlens, cu_seqlens))
    return _attend(_unstacked("qkv", qkv, ("total",)), options, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [total, 2, Hkv, D]."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_offsets(cu_seqlens_q, cu_seqlens_k))
    return _attend((q, *_unstacked("kv", kv, ("total",))), options, dropout_p, deterministic, return_attn_probs)


def _offsets(cu_seqlens_q: Any, cu_seqlens_k: Any) -> dict[str, Any]:
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    checks.tensors_or_arrays(offsets)
    return offsets


def _unstacked(name: str, stacked: Any, leading: tuple[str, ...]) -> tuple[Any, ...]:
    """The name has a letter for each part."""
    checks.tensors_or_arrays({name: stacked})
    dim, parts = len(leading), len(name)
    if stacked.ndim != dim + 3 or stacked.shape[dim] != parts:
        raise ValueError(f"{name} must have shape [{', '.join(leading)}, {parts}, H, D], got {list(stacked.shape)}")
    if isinstance(stacked, torch.Tensor):
        return stacked.unbind(dim)  # whose gradient is one stack, where each index's would be a whole tensor
    return tuple(stacked[..., n, :, :] for n in range(parts))


def _attend(
    qkv: tuple[Any, ...], options: dict[str, Any], dropout_p: float, deterministic: bool, return_attn_probs: bool
) -> Any:
    weights = None
    if return_attn_probs and dropout_p:
        weights = arrays.call_with_tensors(signed_weights, q=qkv[0], k=qkv[1], dropout_p=dropout_p, **options)
    out, lse = attention(*qkv, **options, dropout_p=dropout_p, deterministic=deterministic, return_lse=True)
    if not return_attn_probs:
        return out
    if weights is None:
        weights = out.new_empty(0) if isinstance(out, torch.Tensor) else out.reshape(-1)[:0]
    return out, lse, weights
