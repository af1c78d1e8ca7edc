"""Appending to a cache, and attention after that, in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from portakern.reference.attention import attention
from portakern.reference.rope import rope
from portakern.runtime import arrays


@arrays.accepted
def append_to_cache(
    k_cache: Any, v_cache: Any, k: Any, v: Any, kv_lens: Any, *, block_table: Any = None, k_scale: Any = None,
    v_scale: Any = None,
) -> None:  # fmt: skip
    table = torch.arange(len(k), device=k.device)[:, None] if block_table is None else block_table
    page_size, positions = k_cache.shape[1], kv_lens[:, None] + torch.arange(k.shape[1], device=k.device)
    sequence, token = ((positions >= 0) & (positions < page_size * table.shape[1])).nonzero(as_tuple=True)
    positions = positions[sequence, token]
    pages = table[sequence, positions // max(page_size, 1)].long()
    exists = (pages >= 0) & (pages < len(k_cache))
    places = pages[exists], positions[exists] % max(page_size, 1)
    # The keys come last, as a latent cache's values are part of them.
    for cache, new, scale in ((v_cache, v, v_scale), (k_cache, k, k_scale)):
        new = new[sequence[exists], token[exists]].detach()
        if cache.itemsize == 1:
            new = _quantized(new.float(), cache, 1.0 if scale is None else scale, places)
        cache[places] = new.to(cache.dtype)


def _quantized(x: torch.Tensor, cache: torch.Tensor, scale: Any, places: tuple[torch.Tensor, ...]) -> torch.Tensor:
    scales, largest = torch.as_tensor(scale, device=x.device), 127 if cache.dtype == torch.int8 else 448
    if scales.shape == cache.shape[:-1]:  # a number as the divisor would become a multiplication on a GPU
        scales[places] = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1) / x.new_full((1,), largest)
    own = scales.expand(cache.shape[:-1])[places][..., None]
    x = (x / own).masked_fill(own == 0, 0).clamp(-largest, largest)
    return x.round().nan_to_num() if cache.dtype == torch.int8 else x


@arrays.accepted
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
    options = dict[str, Any](scale=softmax_scale, causal=bool(causal), softcap=max(softcap, 0.0))
    options["window"] = tuple(max(side, -1) for side in window_size)
    (batch, queries, heads, _), page_size = q.shape, k_cache.shape[1]
    rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
    table = rows[:, None] if block_table is None else block_table
    capacity = page_size * table.shape[1]
    ends = torch.as_tensor(capacity if cache_seqlens is None else cache_seqlens).expand(batch).tolist()

    def places(n: int, begin: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(begin, end, device=q.device)
        return table[n, positions // page_size].long(), positions % page_size

    def rotated(x: torch.Tensor, first: int, step: int) -> torch.Tensor:
        if rotary_cos is None:
            return x
        positions = first + step * torch.arange(x.shape[1], device=q.device)
        return rope(x, rotary_cos, rotary_sin, positions=positions, interleaved=rotary_interleaved)

    out = q.new_empty((batch, queries, heads, v_cache.shape[3]))
    lse = q.new_empty((batch, heads, queries), dtype=torch.promote_types(q.dtype, torch.float32))
    for n, end in enumerate(ends):
        own_q = rotated(q[n, None], end, int(causal or options["window"] != (-1, -1)))
        if k is not None:
            fitting = max(min(k.shape[1], capacity - end), 0)
            new = places(n, end, end + fitting)
            k_cache[new], v_cache[new] = rotated(k[n, None, :fitting], end, 1)[0], v[n, :fitting]
            end += k.shape[1]
        if end > capacity:
            out[n], lse[n] = torch.nan, torch.nan
            continue
        used = places(n, 0 if cache_leftpad is None else int(cache_leftpad[n]), end)
        options["alibi_slopes"] = None if alibi_slopes is None else alibi_slopes.expand(batch, -1)[n]
        out[n, None], lse[n, None] = attention(
            own_q, k_cache[used][None], v_cache[used][None], **options, return_lse=True
        )
    return (out, lse) if return_softmax_lse else out
