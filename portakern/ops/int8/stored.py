"""Either kind of weight as the kernels take it, by way of kernels/lib/weights.h."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8 import quantizing
from portakern.ops.operands import as_source
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import SharedType
from portakern.ops.sizes import ceil_div
from portakern.runtime.arguments import VECTOR_BYTES
from portakern.weights import Int8Weight, PackedWeight

_WORD_BYTES = 4


class Stored(NamedTuple):
    type: SharedType  # the config's Weights
    values: torch.Tensor  # both have a dimension of groups
    scales: torch.Tensor
    depth: int  # with any padding
    rotated: bool
    bits: int  # of each code
    is_packed: bool

    @property
    def lines(self) -> int:
        return self.values.shape[1]


def stored(plan: Plan, weight: Int8Weight | PackedWeight) -> Stored:
    values, scales = (x if x.dim() == 3 else x[None] for x in (weight.values, weight.scales))
    if isinstance(weight, Int8Weight):
        name = f"pk::Int8Weights<{weight.block or 0}>"
        return Stored(SharedType(name, 0), as_source(plan, values), scales, values.shape[2], weight.rotated, 8, False)
    values, scales = _aligned(plan, values), _aligned(plan, scales)
    alignment = VECTOR_BYTES if values.shape[2] % VECTOR_BYTES == 0 else _WORD_BYTES
    name, bits = f"pk::PackedWeights<pk::gguf::{weight.kind}, {alignment}>", 8 * values.shape[2]
    return Stored(SharedType(name, 0), values, scales, weight.in_features, False, bits // weight.in_features, True)


def _aligned(plan: Plan, rows: torch.Tensor) -> torch.Tensor:
    """With each row as well aligned as a new tensor's would be."""
    grain = min(rows.shape[2] & -rows.shape[2], VECTOR_BYTES)
    steps = [step for size, step in zip(rows.shape[:2], rows.stride(), strict=False) if size > 1]
    if rows.stride(2) == 1 and not any(at % grain for at in (rows.data_ptr(), *steps)):
        return rows
    return plan.fill(plan.empty(rows.shape, rows.dtype), rows)


def product_dtype(dtype: torch.dtype, is_wide: bool) -> torch.dtype:
    """In which activations of that dtype meet the weights."""
    return torch.float32 if is_wide and dtype == torch.float16 else dtype


def grouping(offsets: Any) -> dict[str, Any]:
    """For the config of a kernel that may take groups."""
    return {"grouped": offsets is not None, "offset": torch.int32 if offsets is None else offsets.dtype}


def slots(rows: int, tile_rows: int, offsets: Any) -> int:
    """How many tiles the rows may make: see kernels/lib/groups.h."""
    return ceil_div(rows, tile_rows) if offsets is None else min(rows, rows // tile_rows + len(offsets) + 1)


def unpacked(plan: Plan, weight: PackedWeight, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    """As floats, or as rotated int8 and its rows' scales."""
    source, rounds = stored(plan, weight), dtype == torch.int8
    depth = quantizing.padded_depth(weight.in_features, rounds)
    out = plan.empty((*weight.shape[:-1], depth), dtype)
    scales = plan.empty((*weight.shape[:-1], 1), torch.float32) if rounds else None
    runs, rows = depth // quantizing.RUN, out.numel() // depth
    share = quantizing.wide_share(plan.site, runs, 0)
    kernel = templates.kernel(
        "int8/unpack", weights=source.type, output=dtype, threads=share.most_threads, rotate=True, block=0,
        high_plane=False, held=share.held, is_long=share.held * share.row_threads < runs, whole=True,
    )  # fmt: skip
    plan.launch(
        kernel, values=source.values, scales=source.scales, out=out.view(rows, depth),
        out_scales=None if scales is None else scales.view(rows), grid=rows, block=share.row_threads,
    )  # fmt: skip
    return out, scales
