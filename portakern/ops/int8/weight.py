"""Makes, checks and dequantises int8 weights."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks
from portakern.ops.int8 import quantizing
from portakern.ops.int8.product import OVERFLOWING_DEPTH
from portakern.ops.op import Op
from portakern.ops.operands import contiguous
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.runtime import arrays
from portakern.weights import Int8Weight


def check_weight(weight: Int8Weight) -> None:
    """Raises unless its fields fit together."""
    check_block("weight.block", weight.block, optional=True)
    checks.tensor("weight.values", weight.values, (torch.int8,))
    checks.tensor("weight.scales", weight.scales, (torch.float32,))
    depth = quantizing.padded_depth(weight.in_features, weight.rotated)
    rows, blocks = weight.values.shape[0], ceil_div(depth, weight.block) if weight.block else 1
    for name, tensor, shape in (("values", weight.values, [rows, depth]), ("scales", weight.scales, [rows, blocks])):
        if list(tensor.shape) != shape:
            raise ValueError(f"weight.{name} must have shape {shape}, got {list(tensor.shape)}")
    _check_size("weight", rows, weight.in_features)
    checks.same_device(values=weight.values, scales=weight.scales)


def _check_size(name: str, rows: int, depth: int) -> None:
    checks.length(f"{name}'s rows", rows)
    if depth >= OVERFLOWING_DEPTH:
        raise ValueError(f"{name}'s K must be under {OVERFLOWING_DEPTH}, or an int32 sum could overflow; got {depth}")


def check_block(name: str, block: Any, optional: bool = False) -> None:
    if block not in quantizing.BLOCKS and not (optional and block is None):
        raise ValueError(f"{name} must be 32 or 128{', or None for the whole row' * optional}, got {block!r}")


def by_block(scales: torch.Tensor) -> torch.Tensor:
    """The same [N, blocks] scales, laid out as the product loads them."""
    return scales.T.contiguous().T


def quantize(w: Any, *, block: int | None = None, rotate: bool = False) -> Int8Weight:
    """Quantises a float [N, K] matrix symmetrically, to nearest even.

    Args:
        block: how many elements along K share a scale: 32, 128, or None for the whole row.
        rotate: first spread outliers with an orthonormal Hadamard transform over blocks of 128 along K.
    """
    if arrays.is_array(w):
        with arrays.stream_of(w):
            return quantize(arrays.to_tensor("w", w), block=block, rotate=rotate)
    checks.tensor("w", w, checks.FLOATS)
    checks.rank("w", w, ("N", "K"))
    check_block("block", block, optional=True)
    _check_size("w", *w.shape)
    values, scales = _quantize_op.call(w.detach(), block or 0, bool(rotate))
    return Int8Weight(values, scales, w.shape[1], block, bool(rotate))


def _plan_quantize(plan: Plan, w: torch.Tensor, block: int, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values, _, scales = quantizing.quantized(plan, w, block, rotate)
    return values, contiguous(plan, scales[:, : len(w)]).T


def _plan_dequantize(plan: Plan, values: Any, scales: Any, block: int, rotated: bool, depth: int) -> torch.Tensor:
    return quantizing.restore(plan, plan.empty((len(values), depth), torch.float32), values, rotated, scales, block)


def _fake_quantize(w: torch.Tensor, block: int, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    rows, depth = w.shape[0], quantizing.padded_depth(w.shape[1], rotate)
    scales = w.new_empty((ceil_div(depth, block) if block else 1, rows), dtype=torch.float32)
    return w.new_empty((rows, depth), dtype=torch.int8), scales.T


_quantize_op = Op("quantize(Tensor w, int block, bool rotate) -> (Tensor, Tensor)", _plan_quantize, _fake_quantize)
Op(
    "dequantize(Tensor values, Tensor scales, int block, bool rotated, SymInt depth) -> Tensor",
    _plan_dequantize,
    lambda values, scales, block, rotated, depth: scales.new_empty((values.shape[0], depth)),
    check=lambda values, scales, block, rotated, depth: check_weight(
        Int8Weight(values, scales, depth, block or None, rotated)
    ),
)
