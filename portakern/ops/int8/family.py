"""The int8 ops' record."""

from __future__ import annotations

import itertools

import torch

from portakern.ops.family import HALVES, LENGTHS, Calls, Example, Family
from portakern.ops.int8 import linear, matmul, quantizing
from portakern.ops.plan import Plan
from portakern.weights import Int8Weight, PackedWeight, packing

BF16, INT8 = torch.bfloat16, torch.int8
_LAYERS = ((4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336))  # Llama 3 8B's


def _exact(M: int = 8192, N: int = 8192, K: int = 8192) -> Calls:
    return lambda plan: matmul.multiply(plan, plan.empty((M, K), INT8), plan.empty((N, K), INT8), *[None] * 4)


def _layer(
    mode: str = "row", M: int = 8192, N: int = 8192, K: int = 8192, block: int = 128, weight_block: int = 0,
    dtype: torch.dtype = BF16,
) -> Calls:  # fmt: skip
    def call(plan: Plan) -> None:
        values, _, scales = quantizing.quantized(plan, plan.empty((N, K), dtype), weight_block, True)
        weight = Int8Weight(values, scales.T, K, weight_block or None, True)
        linear.multiply(plan, plan.empty((M, K), dtype), weight, None, mode, block)

    return call


def _packed(kind: str, M: int, experts: tuple[int, ...] = (), N: int = 14336, K: int = 4096) -> Calls:
    def call(plan: Plan) -> None:
        widths = packing.TYPES[kind].widths(K)
        values, scales = (plan.empty((*experts, N, width), torch.uint8) for width in widths)
        offsets = plan.empty((experts[0] + 1,), torch.int32) if experts else None
        weight = PackedWeight(values, scales, K, kind)
        linear.multiply(plan, plan.empty((M, K), BF16), weight, None, linear.BY_ROWS, 128, offsets)

    return call


def _usual_calls(plan: Plan) -> None:
    rows = (*LENGTHS[:6], *range(64, 4097, 64))  # tiles are chosen to fill the device
    for dtype, (N, K), M in itertools.product(HALVES, _LAYERS, rows):
        _layer("row", M, N, K, dtype=dtype)(plan)
        _exact(M, N, K)(plan)


FAMILY = Family(
    "int8",
    {
        "int32": Example("int8_matmul", _exact(), INT8),
        "scaled bf16": Example("int8_matmul", _layer(), INT8),
        "scaled bf16, M=16": Example("int8_matmul", _layer(M=16), INT8),
        "scaled bf16, M=1": Example("int8_few_rows", _layer(M=1)),
        "blocks of 32, M=16": Example("int8_matmul", _layer("block", 16, block=32, weight_block=32), INT8),
        "blocks of 128": Example("int8_matmul", _layer("block"), INT8),
        "blocks of 32": Example("int8_matmul", _layer("block", block=32, weight_block=32), INT8),
        "15bit": Example("int8_matmul", _layer("15bit"), INT8),
        "float activations": Example("int8_dealt_matmul", _layer("float"), BF16),
        "Q4_K, M=1": Example("int8_few_rows", _packed("Q4_K", 1)),
        "Q4_K, M=64": Example("int8_dealt_matmul", _packed("Q4_K", 64), BF16),
        "IQ4_XS to int8": Example("int8_requantize", _packed("IQ4_XS", 4096)),
        "experts": Example("int8_grouped_matmul", _packed("Q4_K", 8192, (8,)), INT8),
    },
    _usual_calls,
    suite=["portakern.suite.int8", "portakern.suite.int8_linear", "portakern.suite.packed"],
    bench=["portakern.tools.bench.int8", "portakern.tools.bench.packed"],
)
