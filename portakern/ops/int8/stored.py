"""Either kind of weight as the kernels take it, by way of kernels/lib/weights.h."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.int8 import quantizing
from portakern.ops.operands import as_source
from portakern.ops.plan import Plan
from portakern.ops.shared_memory import SharedType
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime.arguments import VECTOR_BYTES
from portakern.weights import Int8Weight, PackedWeight

_WORD_BYTES = 4
_REQUANTIZED_BY_THREAD, _MOST_THREADS = 64, 512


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


def decoded(plan: Plan, weight: PackedWeight) -> torch.Tensor:
    source, out = stored(plan, weight), plan.empty(weight.shape, torch.float32)
    rows = out.view(-1, source.depth)
    kernel = templates.kernel("int8/decode", weights=source.type)
    plan.launch(kernel, values=source.values, scales=source.scales, out=rows, grid=len(rows))
    return out


def requantized(plan: Plan, weight: PackedWeight) -> Int8Weight:
    """As `pk.quantize` would make it with `rotate`."""
    source, depth, site = stored(plan, weight), quantizing.padded_depth(weight.in_features, True), plan.site
    values, scales = (
        plan.empty((*weight.shape[:-1], depth), torch.int8),
        plan.empty((*weight.shape[:-1], 1), torch.float32),
    )
    most = min(_MOST_THREADS, site.device.most_threads)
    threads = min(round_up(depth // _REQUANTIZED_BY_THREAD, site.target.wave_size), most)
    is_long = threads * _REQUANTIZED_BY_THREAD < depth
    plan.launch(
        templates.kernel("int8/requantize", weights=source.type, threads=most, is_long=is_long), values=source.values,
        scales=source.scales, out=values.view(-1, depth), out_scales=scales.view(-1), grid=scales.numel(),
        block=threads, ahead=site.device.multiprocessors * (most // threads),
    )  # fmt: skip
    return Int8Weight(values, scales, weight.in_features, None, True)
