"""The int8 product beside cuBLAS's int8 and bf16 ones."""

from __future__ import annotations

import functools

import torch
from torch.nn.functional import linear

from portakern import reference
from portakern.bench.measure import Contest, Row, sample
from portakern.ops.int8 import int8_matmul
from portakern.suite.accuracy import require_equal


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
