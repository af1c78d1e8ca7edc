"""The int8 product beside cuBLAS's int8 and bf16 ones."""

from __future__ import annotations

import functools
import random
from typing import Any

import torch
from torch.nn.functional import linear

from portakern import reference
from portakern.nn import Int8Linear
from portakern.ops.int8 import int8_linear, int8_matmul, quantize
from portakern.suite.accuracy import error_share, require_equal
from portakern.tools.bench.measure import Contest, Row, SetUp, Workload, on_the_host, sample
from portakern.tools.bench.random_shapes import HIDDEN_SIZES, LAYER_WIDTHS, random_size, row_of


def matmul(device: torch.device, M: int, N: int, K: int) -> Contest:
    # Normal values, as quantised weights have: a matrix unit's power, and so its clock, depends on its inputs.
    x, w = (torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N))
    a, b = ((32 * values.float()).round().clamp(-127, 127).to(torch.int8) for values in (x, w))

    def error(out: torch.Tensor) -> float:
        some = sample(M, device, 256)
        require_equal(out[some], reference.int8_matmul(a[some], b))
        return 0.0

    peers = {"_int_mm": lambda: torch._int_mm(a, b.T), "bf16 linear": lambda: linear(x, w)}
    return Contest(lambda: int8_matmul(a, b), peers, error, operations=2 * M * N * K)


def layer(
    device: torch.device, M: int, N: int, K: int, rotate: bool = False, weight_block: int | None = None, **options: Any
) -> Contest:
    x, w = (torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N))
    weight = quantize(w, block=weight_block, rotate=rotate)

    def error(out: torch.Tensor) -> float:
        some = sample(M, device)
        truth, baseline = (reference.int8_linear(rows, weight, **options) for rows in (x[some].double(), x[some]))
        return error_share(out[some], truth, baseline)

    peers = {"bf16 linear": lambda: linear(x, w)}
    return Contest(lambda: int8_linear(x, weight, **options), peers, error, operations=2 * M * N * K)


def host_time(device: torch.device, width: int = 4096) -> Contest:
    stock = torch.nn.Linear(width, width, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    ours, x = Int8Linear.from_linear(stock), torch.randn(1, 1, width, dtype=torch.bfloat16, device=device)
    truth, baseline = (reference.int8_linear(given, ours.int8_weight) for given in (x.double(), x))
    return on_the_host(Contest(lambda: ours(x), {}, lambda out: error_share(out, truth, baseline)), lambda: stock(x))


MODES: dict[str, dict[str, Any]] = {
    "rotated rows": {"rotate": True},
    "rows": {"activations": "row"},
    "blocks of 128": {"activations": "block"},
    "blocks of 32": {"activations": "block", "block": 32},
    "15bit": {"activations": "15bit"},
    "float": {"rotate": True, "activations": "float"},
    "all in blocks of 32": {"weight_block": 32, "block": 32},
}
SHAPES = (
    (1, 14336, 4096),
    (16, 14336, 4096),
    (512, 4096, 4096),
    (512, 11008, 4096),
    (2048, 14336, 4096),
    (8192, 8192, 8192),
)

ROWS = [
    Row(
        "int8_matmul" if M >= 512 else "int8_matmul, M <= 16",
        f"M{M} N{N} K{K}",
        functools.partial(matmul, M=M, N=N, K=K),
    )
    for M, N, K in SHAPES
]
ROWS += [
    Row(
        f"int8_linear, {mode}" + ", M <= 16" * (M <= 16),
        f"M{M} N{N} K{K}",
        functools.partial(layer, M=M, N=N, K=K, **options),
    )
    for mode, options in MODES.items()
    for M, N, K in SHAPES
    if M > 16 or options.get("rotate")
]
ROWS.append(Row("host time", "Int8Linear, one token", host_time))


def random_row(chance: random.Random) -> Row:
    sides = [chance.choice(HIDDEN_SIZES), chance.choice(LAYER_WIDTHS)]
    chance.shuffle(sides)
    shape = {"M": random_size(chance, 1, 8192), "N": sides[0], "K": sides[1]}
    if chance.random() < 0.5:
        return row_of("int8_matmul", matmul, shape)
    return row_of("int8_linear, rotated rows", functools.partial(layer, rotate=True), shape)


def _tuned_shapes(**options: Any) -> list[SetUp]:
    return [functools.partial(layer, M=M, N=8192, K=K, **options) for M, K in ((4096, 3072), (8192, 5120))]


WORKLOADS = [
    Workload("int8", "int8, row scales", _tuned_shapes(rotate=True)),
    Workload("int8", "int8, block scales", _tuned_shapes()),
]
