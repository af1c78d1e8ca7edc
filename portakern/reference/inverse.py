"""The chunked inverse in plain PyTorch, by substitution in at least fp32."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from portakern import arrays
from portakern.ops import checks


@arrays.accepted
def chunked_inverse(
    a: Any, *, layout: str = "contiguous", upper: bool = False, cu_seqlens: Any = None, out_dtype: Any = None
) -> Any:
    checks.not_implemented("chunked_inverse", upper=upper, cu_seqlens=cu_seqlens is not None)
    size = a.shape[-1]
    if layout == "bsnd":
        length = a.shape[1]
        chunks = pad(a, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).transpose(2, 3)
        return chunked_inverse(chunks, out_dtype=out_dtype).transpose(2, 3).flatten(1, 2)[:, :length]

    strict = a.to(torch.promote_types(a.dtype, torch.float32)).tril(-1)
    identity = torch.eye(size, dtype=strict.dtype, device=a.device)
    return torch.linalg.solve_triangular(identity + strict, identity, upper=False).to(out_dtype or a.dtype)
