"""The int8 product's cases."""

from __future__ import annotations

import torch

from portakern import reference
from portakern.ops.checks import FLOATS
from portakern.ops.int8 import int8_matmul
from portakern.suite.accuracy import require_equal
from portakern.suite.case import Cases, Scale, Trial

FP16, BF16, FP32 = FLOATS


def require_exact(a: torch.Tensor, b: torch.Tensor) -> None:
    require_equal(int8_matmul(a, b), reference.int8_matmul(a, b))


def exact(trial: Trial, M: int, N: int, K: int) -> None:
    require_exact(trial.integers(M, K), trial.integers(N, K))


def largest_sum(trial: Trial) -> None:
    lowest = trial.integers(1, 65536, high=-128)
    require_equal(int8_matmul(lowest, lowest), trial.tensor([[2**30]], torch.int32))


def scaled(trial: Trial, dtype: torch.dtype, M: int = 135, N: int = 264, K: int = 96) -> None:
    scales = (trial.normal(rows, dtype=FP32, scale=0.01) for rows in (M, N))
    bias = trial.normal(N, dtype=dtype)
    trial.compare(int8_matmul, trial.integers(M, K), trial.integers(N, K), *scales, bias, out_dtype=dtype)


def kinds_of_scale(trial: Trial) -> None:
    a, b = trial.integers(2, 5, 48), trial.integers(7, 48)
    per_token, per_column = trial.normal(2, 5, 1, dtype=FP32), trial.normal(7, 2, dtype=FP32)[:, 0]
    for extras in ((0.25,), (per_token,), (None, per_column), (None, None, per_column), (per_token[0, 0, 0], 3)):
        trial.compare(int8_matmul, a, b, *extras, out_dtype=FP32)


def views(trial: Trial) -> None:
    a, b = trial.integers(3, 8, 96), trial.integers(96, 96)
    require_exact(a[:, 2:6, :64], b[:40, 16:80])
    require_exact(a.flatten()[1:961].view(10, 96), b.T)
    require_exact(a[0, 0], b[:1].expand(5, 96))


def empty(trial: Trial) -> None:
    for M, N, K in ((0, 4, 16), (4, 0, 16), (4, 4, 0)):
        exact(trial, M, N, K)


def beyond_32_bits(trial: Trial) -> None:
    a, b = trial.integers(2**16 + 1, 32), trial.integers(2**15, 32)
    require_equal(int8_matmul(a, b)[-2:], reference.int8_matmul(a[-2:], b))


CASES = Cases("int8")
for _M, _N, _K in ((1, 3, 17), (100, 72, 1040), (257, 300, 144), (5, 20, 2500)):
    CASES.add(exact, M=_M, N=_N, K=_K)
CASES.add(largest_sum, Scale.FULL)
CASES.add(scaled, dtype=BF16)
CASES.add(scaled, Scale.FULL, dtype=FP16)
CASES.add(scaled, dtype=FP32, N=67)
CASES.add(scaled, dtype=BF16, M=20, N=300, K=2100)
CASES.add(kinds_of_scale)
CASES.add(views)
CASES.add(empty)
CASES.add(exact, Scale.GPU, M=4100, N=4500, K=2064)
CASES.add(scaled, Scale.GPU, dtype=BF16, M=3000, N=3000, K=1024)
CASES.add(scaled, Scale.GPU, dtype=BF16, M=7, N=19000, K=576)
CASES.add(scaled, Scale.GPU, dtype=FP16, M=500, N=11000, K=1024)
CASES.add(beyond_32_bits, Scale.GPU)
