"""The chunked inverse in plain PyTorch, by substitution in at least fp32."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn.functional import pad

from portakern.runtime import arrays


@arrays.accepted
def chunked_inverse(
    a: Any, *, layout: str = "contiguous", upper: bool = False, cu_seqlens: Any = None, out_dtype: Any = None
) -> Any:
    size, out_dtype = a.shape[-1], out_dtype or a.dtype
    if cu_seqlens is not None:
        x = a.to(out_dtype).masked_fill(torch.tensor(True, device=a.device), 0)
        for begin, end in itertools.pairwise(cu_seqlens.clamp(0, a.shape[1]).tolist()):
            x[:, begin:end] = chunked_inverse(a[:, begin:end], layout=layout, upper=upper, out_dtype=out_dtype)
        return x
    if layout == "bsnd":
        length = a.shape[1]
        columns = length - torch.arange(length, device=a.device) // size * size  # that each row's chunk has
        a = a.masked_fill(torch.arange(size, device=a.device) >= columns[:, None, None], 0)
        chunks = pad(a, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).transpose(2, 3)
        return chunked_inverse(chunks, upper=upper, out_dtype=out_dtype).transpose(2, 3).flatten(1, 2)[:, :length]

    a = a.to(torch.promote_types(a.dtype, torch.float32))
    identity = torch.eye(size, dtype=a.dtype, device=a.device)
    return torch.linalg.solve_triangular(identity + (a.triu(1) if upper else a.tril(-1)), identity, upper=upper).to(
        out_dtype
    )
