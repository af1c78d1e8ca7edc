"""A quantised weight matrix."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from portakern import arrays
from portakern.ops import checks
from portakern.ops.int8 import quantizing
from portakern.ops.int8.product import OVERFLOWING_DEPTH
from portakern.ops.op import Op, Plan
from portakern.ops.sizes import ceil_div


@dataclass(frozen=True, eq=False)
class Int8Weight:
    """An [N, K] matrix as int8 and scales. `pk.quantize` and `pk.from_gguf` make one."""

    values: torch.Tensor  # int8 [N, K padded with zeros to a multiple of 16, or of 128 before it was rotated]
    scales: torch.Tensor  # fp32 [N, blocks]
    in_features: int
    block: int | None = None  # of K elements that share a scale; None for the whole row
    rotated: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.in_features

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int) -> Int8Weight:
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def dequantize(self) -> torch.Tensor:
        """fp32 [N, K], unrotated."""
        self.check()
        return _dequantize_op.call(self.values, self.scales, self.block or 0, self.rotated, self.in_features)

    def check(self) -> None:
        """Raises unless the fields fit together."""
        check_block("weight.block", self.block, optional=True)
        checks.tensor("weight.values", self.values, (torch.int8,))
        checks.tensor("weight.scales", self.scales, (torch.float32,))
        depth = quantizing.padded_depth(self.in_features, self.rotated)
        rows, blocks = self.values.shape[0], ceil_div(depth, self.block) if self.block else 1
        for name, tensor, shape in (("values", self.values, [rows, depth]), ("scales", self.scales, [rows, blocks])):
            if list(tensor.shape) != shape:
                raise ValueError(f"weight.{name} must have shape {shape}, got {list(tensor.shape)}")
        _check_size("weight", rows, self.in_features)
        checks.same_device(values=self.values, scales=self.scales)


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


def _plan_quantize(w: torch.Tensor, block: int, rotate: bool) -> Plan:
    quantizer = quantizing.Quantizer(w, block, rotate)

    def plan(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, _, scales = quantizer(w)
        return values, scales[:, : len(w)].contiguous().T

    return plan


def _fake_quantize(w: torch.Tensor, block: int, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    rows, depth = w.shape[0], quantizing.padded_depth(w.shape[1], rotate)
    scales = w.new_empty((ceil_div(depth, block) if block else 1, rows), dtype=torch.float32)
    return w.new_empty((rows, depth), dtype=torch.int8), scales.T


_quantize_op = Op("quantize(Tensor w, int block, bool rotate) -> (Tensor, Tensor)", _plan_quantize, _fake_quantize)
_dequantize_op = Op(
    "dequantize(Tensor values, Tensor scales, int block, bool rotated, SymInt depth) -> Tensor",
    functools.partial(quantizing.Restorer, dtype=torch.float32),
    lambda values, scales, block, rotated, depth: scales.new_empty((values.shape[0], depth)),
)
