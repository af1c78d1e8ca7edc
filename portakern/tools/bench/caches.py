"""Decoding from 8-bit and latent caches."""

from __future__ import annotations

import functools
from typing import Any

import torch

from portakern import reference
from portakern.ops.attention import attention
from portakern.ops.attention.cache_append import append_to_cache
from portakern.suite.accuracy import error_share
from portakern.tools.bench.attention import BF16, DECODE_SHAPES
from portakern.tools.bench.measure import Contest, Row, copy_of


def _last_sequences_error(out: torch.Tensor, q: torch.Tensor, *cache: torch.Tensor, **scales: Any) -> float:
    cache, scales = tuple(x[-1:] for x in cache), {name: x[-1:] for name, x in scales.items()}
    wide = (x if x.itemsize == 1 else x.double() for x in (q[-1:], *cache))
    return error_share(out[-1:], reference.attention(*wide, **scales), reference.attention(q[-1:], *cache, **scales))


def quantized(device: torch.device, dtype: torch.dtype, B: int, Tk: int, H: int = 32, Hkv: int = 8) -> Contest:
    """With a scale for each token and head."""
    q = torch.randn(B, 1, H, 128, dtype=BF16, device=device)
    k, v = torch.randn(2, B, Tk, Hkv, 128, dtype=BF16, device=device)
    caches = [torch.empty_like(x, dtype=dtype) for x in (k, v)]
    scales: dict[str, Any] = {name: torch.empty(B, Tk, Hkv, device=device) for name in ("k_scale", "v_scale")}
    append_to_cache(caches[0], caches[1], k, v, torch.zeros(B, dtype=torch.int32, device=device), **scales)
    return Contest(
        functools.partial(attention, q, *caches, **scales),
        {"ours in bf16": lambda: attention(q, k, v)},
        lambda out: _last_sequences_error(out, q, *caches, **scales),
        moved_bytes=sum(x.nbytes for x in (*caches, *scales.values())),
    )


def latent(device: torch.device, H: int, B: int = 64, Tk: int = 4096) -> Contest:
    q, k = (torch.randn(B, *sizes, 576, dtype=BF16, device=device) for sizes in ((1, H), (Tk, 1)))
    return Contest(
        functools.partial(attention, q, k, k[..., :512]),
        {"copy": copy_of(k)},
        lambda out: _last_sequences_error(out, q, k, k[..., :512]),
        moved_bytes=k.nbytes,
        peer_work={"copy": 2},
    )


ROWS = [
    *(
        Row(f"decode, {name} cache", f"B{B} H32 Hkv8 Tk{Tk} D128", functools.partial(quantized, dtype=x, B=B, Tk=Tk))
        for name, x in (("int8", torch.int8), ("fp8", torch.float8_e4m3fn))
        for B, Tk in DECODE_SHAPES
    ),
    *(Row("decode, latent cache", f"B64 H{H} Tk4096 D576 Dv512", functools.partial(latent, H=H)) for H in (16, 128)),
]
