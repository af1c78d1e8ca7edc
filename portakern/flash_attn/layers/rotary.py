"""Rotary embeddings with flash-attn's signatures, on `pk.rope`."""

from __future__ import annotations

from typing import Any

import torch

from portakern import reference
from portakern.flash_attn import places
from portakern.ops.attention.rope import rope

Offsets = int | torch.Tensor


def apply_rotary_emb(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: Offsets = 0, cu_seqlens: torch.Tensor | None = None, max_seqlen: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """x is [B, T, H, D], or with `cu_seqlens` [total, H, D]. Each sequence's positions start at its offset."""
    if cu_seqlens is not None:
        sequences, positions, exists = places.of_tokens(cu_seqlens, len(x))
        positions += seqlen_offsets[sequences] if isinstance(seqlen_offsets, torch.Tensor) else seqlen_offsets
        rotated = rope(x[None], cos, sin, positions=positions * exists, interleaved=interleaved)[0]
    elif not isinstance(seqlen_offsets, torch.Tensor):
        if seqlen_offsets < 0:
            raise ValueError(f"seqlen_offsets must not be negative, got {seqlen_offsets}")
        rotated = rope(x, cos[seqlen_offsets:], sin[seqlen_offsets:], interleaved=interleaved)
    else:
        positions = torch.arange(x.shape[1], device=x.device) + seqlen_offsets.reshape(-1, 1)
        rotated = rope(x, cos, sin, positions=positions, interleaved=interleaved)
    return _written(x, rotated) if inplace else rotated


def _written(x: torch.Tensor, rotated: torch.Tensor) -> torch.Tensor:
    try:
        return x.copy_(rotated)
    except RuntimeError:  # autograd allows no write to a leaf. flash-attn makes it all the same
        x.detach().copy_(rotated.detach())
        return rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False) -> Any:
    """In plain PyTorch, as its name says. The tables have a row for each token, and may have a batch dimension."""
    positions = torch.arange(cos.shape[:-1].numel(), device=x.device).view(cos.shape[:-1])
    return reference.rope(x, cos.flatten(0, -2), sin.flatten(0, -2), positions=positions, interleaved=interleaved)


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None, interleaved: bool = False, seqlen_offsets: Offsets = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:  # fmt: skip
    """Rotates q and k in place, in [B, T, 3, H, D], or with `num_heads_q` in [B, T, H + 2 Hkv, D]."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    else:
        raise ValueError(f"qkv must be [B, T, 3, H, D], or [B, T, num_heads_q + 2 Hkv, D]; got {list(qkv.shape)}")
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _written(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> torch.Tensor:
    """Rotates k in place, in [B, T, 2, H, D]."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _written(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables. With a `scale_base` it is XPos, which scales queries and keys by opposite powers."""

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._frequencies(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _frequencies(self, device: Any) -> torch.Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Programs call this, and read the tables, to pass them to `flash_attn_with_kvcache`."""
        old = self._cos_cached
        if old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # training may follow
            stored = self.get_buffer("inv_freq")  # which a model may have scaled, or rounded by a cast
            frequencies = stored.to(device) if stored.dtype == torch.float32 else self._frequencies(device)
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles, scales = positions * frequencies, torch.ones_like(positions)
            if self.scale_base is not None:
                decays = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
                scales = decays ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_cached, self._sin_cached = ((x * scales).to(dtype) for x in (angles.cos(), angles.sin()))
            self._cos_k_cached, self._sin_k_cached = ((x / scales).to(dtype) for x in (angles.cos(), angles.sin()))
        self._seq_len_cached = seqlen

    def forward(
        self, qkv: torch.Tensor, kv: torch.Tensor | None = None, seqlen_offset: Offsets = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """Rotates in place. With `kv`, the first argument is q alone, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, torch.Tensor):
            max_seqlen = max(qkv.shape[1], 0 if kv is None else kv.shape[1]) + seqlen_offset
        if max_seqlen is None and self._cos_cached is None:
            raise ValueError("with a tensor as seqlen_offset, the first call needs max_seqlen")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        of_q, of_k = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
