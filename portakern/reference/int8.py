"""The int8 ops in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from portakern.runtime import arrays
from portakern.weights import Int8Weight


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


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Padded with zeros to a multiple of 128 along K, and put through the orthonormal Hadamard transform."""
    hadamard = torch.ones(1, 1, dtype=x.dtype, device=x.device)
    while len(hadamard) < 128:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    blocks = pad(x, (0, -x.shape[-1] % 128))
    return (blocks.unflatten(-1, (blocks.shape[-1] // 128, 128)) @ (hadamard / 128**0.5)).flatten(-2)


def _prepared(x: torch.Tensor, rotate: bool) -> torch.Tensor:
    return rotated(x) if rotate else pad(x, (0, -x.shape[-1] % 16))


def _rounded(x: torch.Tensor, rotate: bool, block: int | None, largest: int = 127) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole numbers, and their scales [..., blocks]."""
    x = _prepared(x.detach().double(), rotate).float()  # in fp32, a rotation can be 16 units in the last place off
    depth = x.shape[-1]
    count, block = (-(-depth // block), block) if block else (1, max(depth, 1))
    blocks = pad(x, (0, count * block - depth)).unflatten(-1, (count, block))
    scales = blocks.abs().amax(-1, keepdim=True) / blocks.new_tensor(largest)
    return (blocks / scales).where(scales > 0, 0).round().flatten(-2)[..., :depth], scales[..., 0]


def _scaled(values: torch.Tensor, scales: torch.Tensor, block: int | None) -> torch.Tensor:
    return values * (scales.repeat_interleave(block, -1)[..., : values.shape[-1]] if block else scales)


def quantize(w: Any, *, block: int | None = None, rotate: bool = False) -> Int8Weight:
    values, scales = _rounded(torch.as_tensor(w).float(), rotate, block)
    return Int8Weight(values.to(torch.int8), scales, w.shape[1], block, rotate)


@arrays.accepted
def int8_linear(
    x: Any, weight: Int8Weight, bias: Any = None, *, activations: str | None = None, block: int = 128
) -> Any:
    """Activations are always rounded in fp32, as the kernel rounds them; the rest is in x's dtype."""
    mode = activations or ("row" if weight.rotated else "block")
    if mode == "float":
        left = _prepared(x.double(), weight.rotated).to(x.dtype)
    else:
        own_block, largest = {"row": (None, 127), "block": (block, 127), "15bit": (None, 127 * 128)}[mode]
        values, scales = _rounded(x, weight.rotated, own_block, largest)
        straight_through = _prepared(x - x.detach(), weight.rotated)
        left = _scaled(values.double(), scales.double(), own_block).to(x.dtype) + straight_through
    right = _scaled(weight.values.double(), weight.scales.double(), weight.block).to(x.dtype)
    return torch.nn.functional.linear(left, right, None if bias is None else bias.to(x.dtype))
