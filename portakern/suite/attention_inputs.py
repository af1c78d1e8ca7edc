"""Random attention problems, described by a few keywords."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from portakern.suite.case import Trial

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT8, FP8 = torch.int8, torch.float8_e4m3fn


def dense(
    trial: Trial, dtype: torch.dtype = BF16, B: int = 1, Tq: int = 70, Tk: int = 0, H: int = 1, Hkv: int = 0,
    D: int = 128, Dv: int = 0,
) -> list[torch.Tensor]:  # fmt: skip
    shapes = ((B, Tq, H, D), (B, Tk or Tq, Hkv or H, D), (B, Tk or Tq, Hkv or H, Dv or D))
    return [trial.normal(*shape, dtype=dtype) for shape in shapes]


def offsets(trial: Trial, lengths: Sequence[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return trial.tensor([0, *itertools.accumulate(lengths)], dtype)


def problem(
    trial: Trial, mask: str = "", sinks: bool = False, alibi: bool = False, packed: Sequence[int] = (),
    packed_keys: Sequence[int] = (), kv_lens: Sequence[int] = (), page: int = 0, index: torch.dtype = torch.int32,
    cache: torch.dtype | None = None, scales: str = "tokens", latent: bool = False, spans: int = 0, **rest: Any,
) -> tuple[list[torch.Tensor], dict[str, Any]]:  # fmt: skip
    """q, k and v, and attention's options. Keys and values that are not in use hold NaN.

    `mask` is "bool" or "float", then the dimensions that it has in full, as in "bool:BQK". An 8-bit `cache` has
    `scales` for its "tokens" or its "heads", or "none". A `latent` one has its values in its keys. `spans` are
    chunks of that size, which see both ways, but for a few wild ones.
    """
    sizes: dict[str, Any] = {
        name: rest.pop(name) for name in ("dtype", "B", "Tq", "Tk", "H", "Hkv", "D", "Dv") if name in rest
    }
    sequences = len(packed) or len(kv_lens) or sizes.get("B", 1)
    if packed:
        spare = 5  # rows past the last offset
        sizes.update(B=1, Tq=sum(packed) + spare, Tk=sum(packed_keys or packed) + spare)
        q, k, v = (x[0] for x in dense(trial, **sizes))
        k[-spare:] = v[-spare:] = torch.nan
        rest["cu_seqlens_q"] = offsets(trial, packed, index)
        if not page:
            rest["cu_seqlens_k"] = offsets(trial, packed_keys or packed, index)
    else:
        q, k, v = dense(trial, **{**sizes, "B": sequences})
    if page:
        k, v, rest["block_table"] = _pages(trial, k, v, kv_lens, page, index)
    elif not packed:
        for n, length in enumerate(kv_lens):
            k[n, length:] = v[n, length:] = torch.nan
    if kv_lens:
        rest["kv_lens"] = trial.tensor(kv_lens, index)

    if cache:
        (k, rest["k_scale"]), (v, rest["v_scale"]) = (_quantized(trial, x, cache, scales) for x in (k, v))
    if latent:
        v = k[..., : v.shape[-1]]
        rest |= {"v_scale": rest["k_scale"]} if cache else {}

    heads = q.shape[-2]
    if mask:
        keys = rest["block_table"].shape[1] * page if page else k.shape[1]
        rest["mask"] = _mask(trial, mask, (sequences, heads, q.shape[1], keys), q.dtype)
    if spans:
        shifts = torch.arange(sequences)[:, None] * 37
        begins = (torch.arange(q.shape[1]) + shifts) // spans * spans - shifts
        rest["key_spans"] = trial.tensor(torch.stack([begins, begins + spans], -1), index)
        wild = trial.tensor([[9, 3], [torch.iinfo(index).min, torch.iinfo(index).max]], index)
        rest["key_spans"][0, :2] = wild[: q.shape[1]]
    if sinks:
        rest["sinks"] = trial.normal(heads, dtype=FP32, scale=2)
    if alibi:
        rest["alibi_slopes"] = trial.normal(sequences, heads, dtype=FP32, scale=0.05).abs()
    return [q, k, v], rest


def _quantized(trial: Trial, x: torch.Tensor, dtype: torch.dtype, scales: str) -> tuple[torch.Tensor, Any]:
    """A NaN goes into its token's scale, and into an fp8 element."""
    shape = x.shape[:-1] if scales == "tokens" else x.shape[-2:-1]
    scale = (trial.normal(*shape, dtype=FP32).abs() + 1) / (40 if dtype == torch.int8 else 100)
    codes = x.float() if scales == "none" else x.float() / scale[..., None]
    codes = codes.nan_to_num(127).round().clamp(-128, 127) if dtype == torch.int8 else codes.clamp(-448, 448)
    scale = scale + 0 * x[..., 0].float() if scales == "tokens" else scale
    return trial.tensor(codes, dtype), None if scales == "none" else trial.tensor(scale, FP32)


def _pages(trial: Trial, k: Any, v: Any, lengths: Sequence[int], size: int, index: torch.dtype) -> tuple[Any, Any, Any]:
    """Pages in a shuffled order, and a table whose unused entries are far out of range."""
    most = max(lengths) // size + 2
    caches = [trial.normal(len(lengths) * most, size, *x.shape[-2:], dtype=x.dtype) for x in (k, v)]
    table = trial.normal(len(lengths) * most, dtype=FP32).argsort().view(len(lengths), most)
    unused = (
        torch.arange(most * size, device=trial.device).view(most, size) >= trial.tensor(lengths, index)[:, None, None]
    )
    for cache in caches:
        cache[table] = cache[table].masked_fill(unused[..., None, None], torch.nan)
    return caches[0], caches[1], table.masked_fill(unused.all(-1), 2**31 - 1).to(index)


def _mask(trial: Trial, kind: str, whole: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Patches of 128 x 128 that are hidden, clear or mixed, so that tiles of all three kinds occur."""
    shape = [size if letter in kind else 1 for letter, size in zip("BHQK", whole, strict=True)]
    query, key = (torch.arange(size, device=trial.device) // 128 for size in shape[2:])
    patch = (key + query[:, None] + torch.arange(shape[1], device=trial.device)[:, None, None]) % 3
    values = trial.normal(*shape, dtype=dtype)
    values = values.masked_fill((patch == 1) | (values < -0.7), -torch.inf).masked_fill(patch == 2, 0)
    return values > -torch.inf if kind.startswith("bool") else values
