"""Rotary position embedding in plain PyTorch, in at least fp32."""

from __future__ import annotations

from typing import Any

import torch

from portakern.runtime import arrays


@arrays.accepted
def rope(x: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False) -> Any:
    wide, pairs = x.to(torch.promote_types(x.dtype, torch.float32)), cos.shape[1]
    rows = torch.arange(x.shape[1], device=x.device) if positions is None else positions
    cos, sin = (table[rows].unsqueeze(-2).to(wide.dtype) for table in (cos, sin))
    side = -1 if interleaved else -2
    a, b = wide[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], side).flatten(-2)
    return torch.cat([rotated, wide[..., 2 * pairs :]], -1).to(x.dtype)
