"""Softmax's record."""

from __future__ import annotations

import itertools

import torch

from portakern.ops.family import HALVES, LENGTHS, Calls, Example, Family
from portakern.ops.plan import Plan
from portakern.ops.softmax import api, loss, mask_gradient
from portakern.ops.softmax.linear import api as linear
from portakern.ops.softmax.linear import scaling

BF16 = torch.bfloat16
_VOCABULARIES = (128256, 50257)


def _softmax(dtype: torch.dtype, width: int, rows: int = 4096, learns: bool = True) -> Calls:
    def call(plan: Plan) -> None:
        y = api.forward(plan, plan.empty((rows, width), dtype), -1, None, 1.0, False, None, log=False)
        if learns:
            api.backward(plan, y, y, -1, dtype, 1.0, False, masked=False, log=False)

    return call


def _cross_entropy(dtype: torch.dtype, width: int, rows: int = 4096) -> Calls:
    def call(plan: Plan) -> None:
        logits, target = plan.empty((rows, width), dtype), plan.empty((rows,), torch.int64)
        mean, count, statistics = loss.forward(plan, logits, target, -100, "mean", 0.0)
        loss.backward(plan, logits, target, statistics, mean, count, -100, 0.0)

    return call


def _linear_cross_entropy(dtype: torch.dtype, width: int = 4096, learns_x: bool = True) -> Calls:
    def call(plan: Plan) -> None:
        x, weight = plan.empty((4096, width), dtype), plan.empty((_VOCABULARIES[1], width), dtype)
        target, wanted = plan.empty((4096,), torch.int64), [learns_x, True, False]
        mean, *_, dweight, _ = linear.forward(plan, x, weight, target, None, 0.0, -100, "mean", 0.0, wanted)
        scaling.scaled(plan, dweight, mean, dtype)

    return call


def _broadcast_mask(plan: Plan) -> None:
    y = plan.empty((64, 8, 128, 128), BF16)
    mask_gradient.summed(plan, y, y, -1, (1, 1, 128, 128), BF16)


def _usual_calls(plan: Plan) -> None:
    for dtype, rows in itertools.product((*HALVES, torch.float32), LENGTHS[:11]):
        for width in LENGTHS[5:]:
            _softmax(dtype, width, rows)(plan)
        for width in _VOCABULARIES:
            _softmax(dtype, width, rows, learns=False)(plan)
            _cross_entropy(dtype, width, rows)(plan)
    for dtype, width in itertools.product(HALVES, (768, 4096)):
        _linear_cross_entropy(dtype, width)(plan)


FAMILY = Family(
    "softmax",
    {
        "bf16": Example("softmax_forward", _softmax(BF16, 1024)),
        "fp32 long": Example("softmax_forward", _softmax(torch.float32, 50257)),
        "bf16 long backward": Example("softmax_backward", _softmax(BF16, 50257)),
        "bf16 cross-entropy": Example("softmax_loss", _cross_entropy(BF16, 50257)),
        "bf16 cross-entropy backward": Example("softmax_loss_backward", _cross_entropy(BF16, 50257)),
        "bf16 broadcast mask's gradient": Example("softmax_mask_gradient", _broadcast_mask),
        "bf16 linear cross-entropy's logits": Example("linear_loss_logits", _linear_cross_entropy(BF16), BF16),
        "bf16 linear cross-entropy's gradient": Example(
            "linear_loss_gradient", _linear_cross_entropy(BF16, learns_x=False), BF16
        ),
    },
    _usual_calls,
    suite=["portakern.suite.softmax", "portakern.suite.linear_loss"],
    bench=["portakern.tools.bench.softmax", "portakern.tools.bench.linear_loss"],
)
