"""Checks attention's tensors against each other."""

from __future__ import annotations

import torch

from portakern.ops import checks
from portakern.ops.attention.options import Extras, Scales, by_name

LARGEST_HEAD, LARGEST_BACKWARD_HEAD = 576, 512
PAGE_GRAIN = 16
_LONGEST = 2**29  # a position plus a window must fit in 32 bits
_NO_SCALES = Scales()


def check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, scales: Scales = _NO_SCALES) -> None:
    packed, paged = extras.cu_seqlens_q is not None, extras.block_table is not None
    _check_combination(extras)
    checks.tensor("q", q, checks.FLOATS)
    checks.rank("q", q, ("total", "H", "D") if packed else ("B", "Tq", "H", "D"))
    leading = ("pages", "page_size") if paged else ("total",) if packed else ("B", "Tk")
    checks.tensor("k", k, (q.dtype, *checks.BYTES))
    checks.tensor("v", v, (k.dtype,))
    for name, tensor, last in (("k", k, "D"), ("v", v, "Dv")):
        checks.rank(name, tensor, (*leading, "Hkv", last))
    sequences = _check_indices(q, extras)

    heads, kv_heads = q.shape[-2], k.shape[-2]
    if k.shape[-1] != q.shape[-1] or not (packed or paged or k.shape[0] == q.shape[0]):
        wanted = f"D={q.shape[-1]}" if packed or paged else f"B={q.shape[0]} and D={q.shape[-1]}"
        raise ValueError(f"k must have q's {wanted}, got shape {list(k.shape)}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have k's [{', '.join(leading)}, Hkv]={list(k.shape[:-1])}, got shape {list(v.shape)}")
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"k's heads must divide q's {heads}, got {kv_heads}; heads come after tokens")
    if not 1 <= q.shape[-1] <= LARGEST_HEAD or v.shape[-1] > LARGEST_HEAD:
        raise ValueError(f"head sizes must be from 1 to {LARGEST_HEAD}, got D={q.shape[-1]} and Dv={v.shape[-1]}")
    if paged and (k.shape[1] == 0 or k.shape[1] % PAGE_GRAIN != 0):
        raise ValueError(f"k's page size must be a multiple of {PAGE_GRAIN}, got {k.shape[1]}")

    queries, keys = q.shape[-3], key_rows(k, extras)
    checks.length("q's and k's lengths together", queries + keys, _LONGEST)
    if extras.mask is not None:
        checks.tensor("mask", extras.mask, (torch.bool, *checks.FLOATS))
        checks.broadcasts("mask", extras.mask, (sequences, heads, queries, keys), "[B, H, Tq, Tk]")
    if extras.key_spans is not None:
        checks.tensor("key_spans", extras.key_spans, checks.INDICES)
        checks.broadcasts("key_spans", extras.key_spans, (sequences, queries, 2), "[B, Tq, 2]")
    for name, per_head, shapes in (
        ("sinks", extras.sinks, [[heads]]),
        ("alibi_slopes", extras.alibi_slopes, [[heads], [sequences, heads], [1, heads]]),
    ):
        if per_head is not None and list(per_head.shape) not in shapes:
            raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes[:2]))}, got {list(per_head.shape)}")
    check_scales("k", k, scales)
    checks.same_device(q=q, k=k, v=v, **by_name(extras), k_scale=scales.k_scale, v_scale=scales.v_scale)


def check_scales(cache_name: str, cache: torch.Tensor, scales: Scales) -> None:
    for name, scale in zip(Scales._fields, scales, strict=True):
        if scale is None:
            continue
        if cache.dtype not in checks.BYTES:
            raise ValueError(f"{name} is for a cache in int8 or float8_e4m3fn, but {cache_name} has {cache.dtype}")
        checks.tensor(name, scale, (torch.float32,))
        checks.broadcasts(name, scale, cache.shape[:-1], f"{cache_name}.shape[:-1]")


def key_rows(k: torch.Tensor, extras: Extras) -> int:
    """The most keys that a batch row can have."""
    return k.shape[-3] * (1 if extras.block_table is None else extras.block_table.shape[1])


def _check_combination(extras: Extras) -> None:
    has = {name for name, value in by_name(extras).items() if value is not None}
    if "block_table" in has and "kv_lens" not in has:
        raise ValueError("block_table needs kv_lens")
    if "cu_seqlens_k" in has and ("block_table" in has or "cu_seqlens_q" not in has):
        raise ValueError("cu_seqlens_k goes with cu_seqlens_q, and not with block_table")
    if "cu_seqlens_q" in has and "cu_seqlens_k" not in has and "block_table" not in has:
        raise ValueError("cu_seqlens_q needs cu_seqlens_k, or block_table")
    for name in ("mask", "key_spans"):
        if "cu_seqlens_q" in has and name in has:
            raise ValueError(f"{name} cannot go with cu_seqlens_q: pad the batch, or leave the {name} out")


def _check_indices(q: torch.Tensor, extras: Extras) -> int:
    """Returns the number of sequences."""
    shapes = {
        "cu_seqlens_q": ("n + 1",),
        "cu_seqlens_k": ("n + 1",),
        "kv_lens": ("B",),
        "block_table": ("B", "max_pages"),
    }
    given = {name: getattr(extras, name) for name in shapes if getattr(extras, name) is not None}
    for name, tensor in given.items():
        checks.tensor(name, tensor, checks.INDICES)
        checks.rank(name, tensor, shapes[name])
    sequences = q.shape[0] if extras.cu_seqlens_q is None else max(extras.cu_seqlens_q.shape[0] - 1, 0)
    for name, tensor in given.items():
        wanted = sequences + int(name.startswith("cu_"))
        if tensor.shape[0] != wanted:
            raise ValueError(f"{name} must have length {wanted} for {sequences} sequences, got {tensor.shape[0]}")
    return sequences


def check_values(q: torch.Tensor, k: torch.Tensor, extras: Extras, left: int, top_left: bool) -> None:
    """Reads the index tensors back, and raises where the kernels would clamp or give NaN."""
    for name, offsets, rows in (("cu_seqlens_q", extras.cu_seqlens_q, q), ("cu_seqlens_k", extras.cu_seqlens_k, k)):
        if offsets is not None:
            checks.offsets(name, offsets, rows.shape[0])
    if extras.kv_lens is None:
        return
    most = key_rows(k, extras) if extras.cu_seqlens_k is None else extras.cu_seqlens_k.diff()
    checks.values_within("kv_lens", extras.kv_lens, 0, most)
    if extras.block_table is not None:
        queries = q.shape[1] if extras.cu_seqlens_q is None else extras.cu_seqlens_q.diff()
        first_seen = (extras.kv_lens - queries - left) * (left >= 0 and not top_left)
        starts = torch.arange(extras.block_table.shape[1], device=q.device) * k.shape[1]
        used = (starts < extras.kv_lens[:, None]) & (starts + k.shape[1] > first_seen[:, None])
        checks.values_within("block_table", extras.block_table * used, 0, max(k.shape[0] - 1, 0))
