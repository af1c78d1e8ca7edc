"""The gated delta rule's record."""

from __future__ import annotations

import itertools

import torch

from portakern.ops.delta_rule import passes
from portakern.ops.family import HALVES, Calls, Example, Family
from portakern.ops.plan import Plan

BF16, FP16 = HALVES


def layer(B: int, T: int, learns: bool = False, dtype: torch.dtype = BF16, D: int = 128) -> Calls:
    """With Qwen3.5's heads."""

    def call(plan: Plan) -> None:
        k, v = (plan.empty((B, T, heads, D), dtype) for heads in (16, 32))
        g, beta = (plan.empty((B, T, 32), gate_dtype) for gate_dtype in (torch.float32, dtype))
        given = passes.Inputs(k, k, v, g, beta, normalize_qk=True)
        passes.backward(plan, given, v, None) if learns else passes.forward(plan, given, True)

    return call


def _usual_calls(plan: Plan) -> None:
    for dtype, B, T, learns in itertools.product(HALVES, (1, 8), (1, 4096), (False, True)):
        layer(B, T, learns, dtype)(plan)


FAMILY = Family(
    "delta_rule",
    {
        "bf16 D=128": Example("delta_rule_forward", layer(8, 4096), BF16, "any"),
        "bf16 D=128, one token": Example("delta_rule_recurrence", layer(8, 1)),
        "backward fp16 D=128, states": Example("delta_rule_backward", layer(8, 4096, True, FP16), FP16, "any"),
        "backward bf16 D=128, chunks": Example("delta_rule_chunk_gradients", layer(8, 4096, True), BF16, "any"),
    },
    _usual_calls,
    suite=["portakern.suite.delta_rule"],
    bench=["portakern.tools.bench.gated_delta"],
)
