"""An int8 linear layer's gradient to its input."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern import dispatch, settings
from portakern.ops import plans, registry, templates
from portakern.ops.int8 import quantizing
from portakern.ops.shared_memory import tile, total_bytes
from portakern.targets import KIB, Target

_COLS = 128

_plans = plans.Plans()


def kernel(target: Target, element: torch.dtype, output: torch.dtype) -> templates.Instance:
    if target.asynchronous_products and element.itemsize == 2 and target.shared_limit >= 192 * KIB:
        rows, depth, waves, stages = 256, 64, 8, 3
    else:
        rows, depth, waves, stages = 64, 64 // element.itemsize, 4, 1 if target.prefetches_in_registers else 2
    parts = {
        "gradient_ring": tile(element, rows, depth).ring(stages),
        "weight_ring": tile(torch.int8, depth, _COLS).ring(stages),
        "buffers": tile(element, depth, _COLS).array(2),
    }
    size = total_bytes(parts.values(), waves, target)
    return templates.kernel("int8/gradient", output=output, **parts, rows=rows, wave_rows=waves, shared_bytes=size)


def _run(upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, *layout: Any) -> Any:
    tensors = (upstream, values, scales)
    key = (settings.current(), layout, *map(plans.layout_of, tensors))
    return (_plans.get(key) or _plans.add(key, _plan(*tensors, *layout)))(*tensors)


def _plan(
    upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, depth: int, block: int, rotated: bool
) -> plans.Plan:
    site, rows, dtype = dispatch.site_of(upstream.device), math.prod(upstream.shape[:-1]), upstream.dtype
    # A rotated weight gives a rotated gradient, which stays in fp32 until it is rotated back.
    shape, written = ((rows, values.shape[1]), torch.float32) if rotated else ((rows, depth), dtype)
    chosen = kernel(site.target, dtype, written)
    jobs = plans.ceil_div(rows, chosen.config["rows"]) * plans.ceil_div(shape[1], _COLS)

    def factors(upstream: torch.Tensor, values: torch.Tensor) -> dict[str, Any]:
        return {"upstream": plans.as_source(upstream.reshape(rows, len(values))), "values": plans.as_source(values)}

    example = site.empty(shape, dtype=written)
    launch = chosen.prepare(
        **factors(upstream, values), scales=scales, block_size=block or max(values.shape[1], 1), out=example, jobs=jobs
    )
    rotate_back = quantizing.Restorer(example, None, 0, True, depth, dtype) if rotated else None

    def plan(upstream: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        launch(**factors(upstream, values), scales=scales, out=(out := site.empty(shape, dtype=written)))
        return (rotate_back(out, None) if rotate_back else out).view(*upstream.shape[:-1], depth)

    return plan


op = registry.register(
    "int8_gradient(Tensor upstream, Tensor values, Tensor scales, SymInt depth, int block, bool rotated) -> Tensor",
    _run,
    lambda upstream, values, scales, depth, *_: upstream.new_empty((*upstream.shape[:-1], depth)),
)
