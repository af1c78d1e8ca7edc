"""Other libraries' attention, on [B, T, H, D]: torch's back ends, and FlashAttention-3 and 4 if installed."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Peer = Callable[..., torch.Tensor]

_NEWEST = {"FA-3": "flash_attn_interface:flash_attn_func", "FA-4": "flash_attn.cute:flash_attn_func"}


def torch_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, mask: Any = None, dropout_p: float = 0.0
) -> torch.Tensor:
    by_head, is_grouped = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)), q.shape[2] != k.shape[2]
    return scaled_dot_product_attention(*by_head, mask, dropout_p, causal, enable_gqa=is_grouped).transpose(1, 2)


def _sdpa(backend: SDPBackend, *inputs: Any, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch_attention(*inputs, **options)


def _efficient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """It takes no grouped heads, so its users repeat them."""
    if q.shape[2] != k.shape[2]:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, q, k, v, **options)


def _flash(function: Callable[..., Any], *inputs: torch.Tensor, causal: bool = False) -> torch.Tensor:
    results = function(*inputs, causal=causal)
    return results[0] if isinstance(results, tuple) else results


@functools.cache
def _newest() -> dict[str, Peer]:
    found: dict[str, Peer] = {}
    for name, place in _NEWEST.items():
        try:
            found[name] = functools.partial(_flash, pkgutil.resolve_name(place))
        except ImportError:
            continue
    return found


def peers(dtype: torch.dtype, mask: Any = None, dropout_p: float = 0.0, **_: Any) -> dict[str, Peer]:
    """Those that may take such a call."""
    cudnn, flash = (functools.partial(_sdpa, x) for x in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION))
    if dtype == torch.float32:
        return {"efficient": _efficient}
    if mask is not None:
        return {"efficient": _efficient, "cuDNN": cudnn}
    return {"FA-2": flash, "cuDNN": cudnn, **({} if dropout_p else _newest())}
