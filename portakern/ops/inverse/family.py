"""The inverse's record."""

from __future__ import annotations

import itertools

import torch

from portakern.ops.family import Calls, Example, Family
from portakern.ops.inverse import chunks
from portakern.ops.plan import Plan

FP32 = torch.float32


def _both_passes(chunk: int, dtype: torch.dtype = FP32) -> Calls:
    def call(plan: Plan) -> None:
        x = chunks.solve(plan, [plan.empty((1, chunk, chunk), dtype)], None, "contiguous", False, dtype)
        chunks.solve(plan, [x, x], None, "contiguous", False, dtype)

    return call


def _usual_calls(plan: Plan) -> None:
    for chunk, dtype in itertools.product((16, 32, 64, 128), (torch.bfloat16, FP32)):
        _both_passes(chunk, dtype)(plan)


FAMILY = Family(
    "inverse",
    {
        **{f"fp32 C={size}": Example("inverse_forward", _both_passes(size), FP32, "any") for size in (32, 64, 128)},
        "fp32 C=64 backward": Example("inverse_backward", _both_passes(64), FP32, "any"),
    },
    _usual_calls,
    suite=["portakern.suite.inverse"],
    bench=["portakern.tools.bench.inverse"],
)
