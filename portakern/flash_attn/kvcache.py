"""Attention over a cache that new keys and values are first appended to."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch

from portakern.flash_attn.options import scoring
from portakern.ops import checks
from portakern.ops.attention import attention, validation
from portakern.ops.attention.cache_append import cache_append
from portakern.ops.attention.options import Extras
from portakern.ops.attention.rope import rope
from portakern.runtime import arrays


class _Cache(NamedTuple):
    k: Any
    v: Any
    lengths: Any
    rows: Any
    starts: Any
    table: Any


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches in place, then attends to the caches. The result has no gradient.

    Args:
        q: [B, Tq, H, D].
        k_cache, v_cache: [rows, capacity, Hkv, D], or with `block_table` [pages, page_size, Hkv, D].
        k, v: [B, T, Hkv, D]; they go to positions `cache_seqlens` and on.
        rotary_cos, rotary_sin: [P, R / 2]. New keys turn by their positions. So do queries, if causal or windowed;
            otherwise they all turn by `cache_seqlens`.
        cache_seqlens: an int or [B]; where each sequence ends before the call. It is not changed.
        cache_batch_idx: [B]; each sequence's row of a dense cache.
        cache_leftpad: [B]; where each sequence starts in its row.
        block_table: [B, max_pages].
        num_splits: a hint that is never needed.
    """
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    checks.number("num_splits", num_splits, 0, checks.LONGEST)
    given = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin, "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad,
        "block_table": block_table, "alibi_slopes": alibi_slopes,
    }  # fmt: skip
    tensors = {name: value for name, value in given.items() if value is not None or name in ("q", "k_cache", "v_cache")}
    is_uniform = not isinstance(cache_seqlens, torch.Tensor) and not arrays.is_array(cache_seqlens)
    if not is_uniform:
        tensors["cache_seqlens"] = cache_seqlens
    if not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        checks.tensors_or_arrays(tensors)
        for name in ("k_cache", "v_cache"):
            if k is not None and arrays.is_array(tensors[name]):
                arrays.to_tensor(name, tensors[name], written=True)  # raises if it would be a copy
        return arrays.call_with_tensors(
            flash_attn_with_kvcache, **{**tensors, "cache_seqlens": cache_seqlens}, softmax_scale=softmax_scale,
            causal=causal, window_size=window_size, softcap=softcap, rotary_interleaved=rotary_interleaved,
            return_softmax_lse=return_softmax_lse,
        )  # fmt: skip

    checks.rank("q", q, ("B", "Tq", "H", "D"))
    length = cache_seqlens if is_uniform else None
    if length is not None:
        cache_seqlens = _for_each_sequence(length, q)
    cache = _Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    _check_cache(q, cache, alibi_slopes)
    _check_new(q, k, v, rotary_cos, rotary_sin, cache_seqlens)
    checks.same_device(**tensors)
    if length is not None:
        _check_room(cache, length, k)
    if not torch.compiler.is_compiling() and checks.reads_indices():
        _check_values(cache)

    with torch.no_grad():
        if rotary_cos is not None:
            positions = cache_seqlens[:, None]
            if q.shape[1] > 1 and (causal or options["window"] != (-1, -1)):
                positions = positions + torch.arange(q.shape[1], dtype=positions.dtype, device=q.device)
            q = rope(q, rotary_cos, rotary_sin, positions=positions, interleaved=rotary_interleaved)
        if k is not None:
            pages = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
            rotary = (rotary_cos, rotary_sin, rotary_interleaved)
            ends = cache_seqlens.new_empty(cache_seqlens.shape)
            cache_append(k_cache, v_cache, k, v, cache_seqlens, pages, *rotary, ends)
            cache = _Cache(k_cache, v_cache, ends, cache.rows, cache.starts, cache.table)
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):  # which would copy the whole cache
            out, lse = _attend(q, cache, {**options, "return_lse": True})
    return (out, lse) if return_softmax_lse else out


def _for_each_sequence(length: Any, q: torch.Tensor) -> torch.Tensor:
    if not isinstance(length, int) and not hasattr(length, "__index__"):
        raise TypeError(f"cache_seqlens must be an integer or a tensor, got {type(length).__name__}")
    if not 0 <= length <= checks.LONGEST:
        raise ValueError(f"cache_seqlens must be from 0 to 2**30, got {length}")
    return q.new_full(q.shape[:1], length if isinstance(length, int) else operator.index(length), dtype=torch.int32)


def _attend(q: torch.Tensor, cache: _Cache, options: dict[str, Any]) -> Any:
    k, v, lengths, rows, starts, table = cache
    batch, capacity = q.shape[0], k.shape[1]
    if lengths is None and (rows is not None or starts is not None or table is not None):
        lengths = _for_each_sequence(capacity * (1 if table is None else table.shape[1]), q)
    if rows is not None and starts is None and capacity > 0 and capacity % validation.PAGE_GRAIN == 0:
        table = rows[:, None]  # each row is one large page
    if table is not None:
        return attention(q, k, v, kv_lens=lengths, block_table=table, **options)

    if rows is None:
        k, v = k[:batch], v[:batch]
    else:
        known = rows.clamp(0, k.shape[0] - 1)
        q, k, v = q.masked_fill((known != rows)[:, None, None, None], torch.nan), k[known], v[known]
    if starts is None:
        return attention(q, k, v, kv_lens=lengths, **options)

    # As a packed batch, whose sequences start where the padding ends. A mask would still multiply its values by zero.
    starts, numbers = starts.clamp(0, capacity), torch.arange(batch + 1, device=q.device)
    out, lse = attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=numbers * q.shape[1],
        cu_seqlens_k=numbers * capacity + torch.nn.functional.pad(starts, (0, 1)),
        kv_lens=(lengths.clamp(min=0) - starts).masked_fill(lengths > capacity, 2**31 - 1), **options,
    )  # fmt: skip
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def _check_cache(q: torch.Tensor, cache: _Cache, alibi_slopes: torch.Tensor | None) -> None:
    """All that attention would refuse is refused here, before the cache is changed."""
    batch = q.shape[0]
    checks.tensor("q", q, checks.FLOATS)
    for name, tensor in (("k_cache", cache.k), ("v_cache", cache.v)):
        checks.tensor(name, tensor, (q.dtype,))
        checks.rank(name, tensor, ("rows or pages", "T", "Hkv", "D"))
    indices = {"cache_seqlens": cache.lengths, "cache_batch_idx": cache.rows, "cache_leftpad": cache.starts}
    for name, tensor in indices.items():
        if tensor is not None:
            checks.tensor(name, tensor, checks.INDICES)
            if list(tensor.shape) != [batch]:
                raise ValueError(f"{name} must have shape [B]={[batch]}, got {list(tensor.shape)}")
            if name != "cache_seqlens" and cache.table is not None:
                raise ValueError(f"{name} is for a dense cache, and cannot go with block_table")
    if alibi_slopes is not None:
        checks.tensor("alibi_slopes", alibi_slopes, checks.FLOATS)
    if cache.v.shape[:3] != cache.k.shape[:3]:
        raise ValueError(f"v_cache must begin with k_cache's {list(cache.k.shape[:3])}, got {list(cache.v.shape)}")

    if cache.table is not None:
        lengths = q.new_empty(batch, dtype=torch.int32) if cache.lengths is None else cache.lengths
        validation.check(
            q, cache.k, cache.v, Extras(alibi_slopes=alibi_slopes, kv_lens=lengths, block_table=cache.table)
        )
        return
    if cache.k.shape[0] < (batch if cache.rows is None else min(batch, 1)):
        raise ValueError(f"k_cache must have a row for each of q's {batch} sequences, got {cache.k.shape[0]}")
    like_k, like_v = (x[: min(batch, 1)].expand(batch, -1, -1, -1) for x in (cache.k, cache.v))
    validation.check(q, like_k, like_v, Extras(alibi_slopes=alibi_slopes))


def _check_room(cache: _Cache, length: int, new: torch.Tensor | None) -> None:
    capacity = cache.k.shape[1] * (1 if cache.table is None else cache.table.shape[1])
    tokens = 0 if new is None else new.shape[1]
    if length + tokens > capacity:
        raise ValueError(
            f"cache_seqlens={length} and {tokens} new tokens do not fit a cache that holds {capacity} for each sequence"
        )


def _check_values(cache: _Cache) -> None:
    """Those that reach the ops only after they were clamped."""
    rows, capacity = cache.k.shape[:2]
    if cache.rows is not None:
        checks.values_within("cache_batch_idx", cache.rows, 0, rows - 1)
    if cache.starts is not None:
        checks.values_within("cache_leftpad", cache.starts, 0, capacity)
        if cache.lengths is not None:
            checks.values_within("cache_seqlens", cache.lengths, 0, capacity)


def _check_new(q: torch.Tensor, k: Any, v: Any, cos: Any, sin: Any, lengths: Any) -> None:
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k and v go together, and so do rotary_cos and rotary_sin: give both or neither")
    if k is not None:
        checks.rank("k", k, ("B", "T", "Hkv", "D"))
    if k is not None and lengths is None:
        raise ValueError("k and v need cache_seqlens, which says where in the cache they go")
    if cos is None:
        return
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need k and v; to rotate q alone, use pk.rope")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must have one shape [P, R / 2] with R at most D={q.shape[3]}, "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )
