"""Makes, checks and dequantises int8 weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import checks
from portakern.ops.int8 import quantizing, stored
from portakern.ops.int8.product import OVERFLOWING_DEPTH
from portakern.ops.op import Op
from portakern.ops.operands import contiguous, reshaped
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.runtime import arrays
from portakern.weights import Int8Weight, PackedWeight, packing, weight_of


def check_weight(weight: Int8Weight | PackedWeight, dimensions: Sequence[str] | None = None) -> None:
    """Raises unless its fields fit together. By default it may be a matrix or experts."""
    if isinstance(weight, PackedWeight):
        if weight.kind not in packing.TYPES:
            raise ValueError(f"weight.kind must be one of {', '.join(packing.TYPES)}, got {weight.kind!r}")
        kind, depth, dtypes = packing.TYPES[weight.kind], weight.in_features, (torch.uint8, torch.uint8)
        if depth < 1 or depth % kind.elements:
            raise ValueError(f"a {weight.kind} weight's K must be a positive multiple of {kind.elements}, got {depth}")
        widths = kind.widths(depth)
    else:
        check_block("weight.block", weight.block, optional=True)
        depth, dtypes = quantizing.padded_depth(weight.in_features, weight.rotated), (torch.int8, torch.float32)
        widths = depth, ceil_div(depth, weight.block) if weight.block else 1
    for name, tensor, dtype, width in zip(
        ("values", "scales"), (weight.values, weight.scales), dtypes, widths, strict=True
    ):
        checks.tensor(f"weight.{name}", tensor, (dtype,))
        if list(tensor.shape) != (shape := [*weight.values.shape[:-1], width]):
            raise ValueError(f"weight.{name} must have shape {shape}, got {list(tensor.shape)}")
    checks.rank("weight", weight.values, dimensions or _dimensions(weight.values))
    _check_size("weight", math.prod(weight.shape[:-1]), weight.in_features)
    checks.same_device(values=weight.values, scales=weight.scales)


def _dimensions(tensor: torch.Tensor) -> tuple[str, ...]:
    return ("E", "N", "K") if tensor.dim() > 2 else ("N", "K")


def _check_size(name: str, rows: int, depth: int) -> None:
    checks.length(f"{name}'s rows", rows)
    if depth >= OVERFLOWING_DEPTH:
        raise ValueError(f"{name}'s K must be under {OVERFLOWING_DEPTH}, or an int32 sum could overflow; got {depth}")


def check_block(name: str, block: Any, optional: bool = False) -> None:
    if block not in quantizing.BLOCKS and not (optional and block is None):
        raise ValueError(f"{name} must be 32 or 128{', or None for the whole row' * optional}, got {block!r}")


def by_block(scales: torch.Tensor) -> torch.Tensor:
    """The same [N, blocks] scales, laid out as the product loads them. Any others stay as they are."""
    return scales.T.contiguous().T if scales.dim() == 2 and scales.is_floating_point() else scales


def quantize(w: Any, *, block: int | None = None, rotate: bool = False) -> Int8Weight:
    """Quantises a float [N, K] matrix, or experts' [E, N, K], symmetrically, to nearest even.

    Args:
        block: how many elements along K share a scale: 32, 128, or None for the whole row.
        rotate: first spread outliers with an orthonormal Hadamard transform over blocks of 128 along K.
    """
    if arrays.is_array(w):
        with arrays.stream_of(w):
            return quantize(arrays.to_tensor("w", w), block=block, rotate=rotate)
    checks.tensor("w", w, checks.FLOATS)
    checks.rank("w", w, _dimensions(w))
    check_block("block", block, optional=True)
    _check_size("w", math.prod(w.shape[:-1]), w.shape[-1])
    values, scales = _quantize_op.call(w.detach().flatten(0, -2), block or 0, bool(rotate))
    if w.dim() == 3:
        values, scales = values.unflatten(0, w.shape[:2]), scales.contiguous().unflatten(0, w.shape[:2])
    return Int8Weight(values, scales, w.shape[-1], block, bool(rotate))


def _plan_quantize(plan: Plan, w: torch.Tensor, block: int, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values, _, scales = quantizing.quantized(plan, w, block, rotate)
    return values, contiguous(plan, scales[:, : len(w)]).T


def _plan_dequantize(plan: Plan, values: Any, scales: Any, block: int, rotated: bool, depth: int, kind: Any) -> Any:
    if kind is not None:
        return stored.decoded(plan, PackedWeight(values, scales, depth, kind))
    out, rows = plan.empty((*values.shape[:-1], depth), torch.float32), math.prod(values.shape[:-1])
    values, scales = (reshaped(plan, x, (rows, x.shape[-1])) for x in (values, scales))
    return quantizing.restore(plan, out, values, rotated, scales, block)


def _fake_quantize(w: torch.Tensor, block: int, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    rows, depth = w.shape[0], quantizing.padded_depth(w.shape[1], rotate)
    scales = w.new_empty((ceil_div(depth, block) if block else 1, rows), dtype=torch.float32)
    return w.new_empty((rows, depth), dtype=torch.int8), scales.T


_quantize_op = Op("quantize(Tensor w, int block, bool rotate) -> (Tensor, Tensor)", _plan_quantize, _fake_quantize)
Op(
    "dequantize(Tensor values, Tensor scales, int block, bool rotated, SymInt depth, str? kind=None) -> Tensor",
    _plan_dequantize,
    lambda values, scales, block, rotated, depth, kind: scales.new_empty(
        (*values.shape[:-1], depth), dtype=torch.float32
    ),
    check=lambda values, scales, block, rotated, depth, kind: check_weight(
        weight_of(values, scales, depth, block, rotated, kind)
    ),
)
