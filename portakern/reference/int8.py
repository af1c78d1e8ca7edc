"""The int8 product in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from portakern import arrays


@arrays.accepted
def int8_matmul(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, bias: Any = None, *, out_dtype: Any = None
) -> Any:
    out = a.double() @ b.double().T  # exact, as every sum is under 2**53; GPUs have no integer matmul in torch
    if scale_a is None and scale_b is None and bias is None:
        return out.to(out_dtype or torch.int32)

    working = torch.float64 if out_dtype == torch.float64 else torch.float32
    rows, cols, bias = (
        torch.as_tensor(missing if given is None else given, dtype=working, device=a.device).flatten()
        for given, missing in ((scale_a, 1), (scale_b, 1), (bias, 0))
    )
    rows = rows if rows.numel() == 1 else rows.reshape(*a.shape[:-1], 1)
    return (out.to(working) * rows * cols + bias).to(out_dtype or torch.float32)
