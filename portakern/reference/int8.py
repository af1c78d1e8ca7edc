"""The int8 ops in plain PyTorch."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn.functional import linear, pad

from portakern.reference import packed
from portakern.runtime import arrays
from portakern.weights import Int8Weight, PackedWeight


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
    return Int8Weight(values.to(torch.int8), scales, w.shape[-1], block, rotate)


def _factors(
    x: torch.Tensor, weight: Int8Weight | PackedWeight, mode: str | None, block: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Activations are always rounded in fp32, as the kernel rounds them; the rest is in x's dtype."""
    if isinstance(weight, PackedWeight):
        x = x.float() if weight.is_wide and x.dtype == torch.float16 else x
        right = exact = packed.dequantized(weight)
        if mode is None:
            mode, block = weight.default_mode(x.numel() // x.shape[-1]), 32
            if mode == "row":  # the gradient still goes through the weights as they are stored
                left, right = _factors(x.detach(), quantize(exact, rotate=True), mode, block)
                straight_through = torch.cat([left, x - x.detach()], -1)
                return straight_through, torch.cat([right, exact.to(x.dtype)], -1)
    else:
        right = _scaled(weight.values.double(), weight.scales.double(), weight.block)
    mode = mode or ("row" if weight.rotated else "block")
    if mode == "float" or (mode == "15bit" and (isinstance(weight, PackedWeight) or right.dim() == 3)):
        return _prepared(x.double(), weight.rotated).to(x.dtype), right.to(x.dtype)
    own_block, largest = {"row": (None, 127), "block": (block, 127), "15bit": (None, 127 * 128)}[mode]
    values, scales = _rounded(x, weight.rotated, own_block, largest)
    straight_through = _prepared(x - x.detach(), weight.rotated)
    return _scaled(values.double(), scales.double(), own_block).to(x.dtype) + straight_through, right.to(x.dtype)


@arrays.accepted
def int8_linear(
    x: Any, weight: Int8Weight | PackedWeight, bias: Any = None, *, activations: str | None = None, block: int = 128
) -> Any:
    left, right = _factors(x, weight, activations, block)
    return linear(left, right, None if bias is None else bias.to(left.dtype)).to(x.dtype)


@arrays.accepted
def grouped_linear(
    x: Any, weight: Int8Weight | PackedWeight, offsets: Any, bias: Any = None, *, activations: str | None = None
) -> Any:
    left, right = _factors(x, weight, activations, 128)
    out, ends = left[:, :0].sum(1, keepdim=True).repeat(1, right.shape[1]), offsets.clamp(0, len(x)).cummax(0).values
    for expert, (begin, end) in enumerate(itertools.pairwise(ends.tolist())):
        out[begin:end] = linear(left[begin:end], right[expert], None if bias is None else bias[expert].to(left.dtype))
    return out.to(x.dtype)
