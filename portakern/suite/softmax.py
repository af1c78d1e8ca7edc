"""Softmax's cases."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern import reference
from portakern.ops.checks import FLOATS
from portakern.ops.softmax import softmax
from portakern.suite.accuracy import error_share, relative_error_share, require_equal
from portakern.suite.case import Cases, Scale, Trial

FP16, BF16, FP32 = FLOATS


def compare(trial: Trial, x: torch.Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Any:
    ours = softmax(x, dim, dtype)
    truth, baseline = reference.softmax(x.to(dtype or x.dtype).double(), dim), reference.softmax(x, dim, dtype)
    trial.within(error_share(ours, truth, baseline))
    trial.within(relative_error_share(ours, truth, baseline), "the relative error")
    return ours


def random(trial: Trial, dtype: torch.dtype, rows: int, width: int, cast: torch.dtype | None = None) -> None:
    compare(trial, trial.normal(rows, width, dtype=dtype, scale=3), dtype=cast)


def non_finite_rows(trial: Trial, dtype: torch.dtype, width: int) -> None:
    x = trial.normal(7, width, dtype=dtype)
    x[1, width // 2], x[2, 0], x[3], x[5, :-1], x[6, 1:] = torch.inf, torch.nan, -torch.inf, -torch.inf, -torch.inf
    compare(trial, x)


def huge_values(trial: Trial) -> None:
    x = trial.tensor([[1e8, 1e8], [-3e38, -3e38], [3e38, -3e38]], FP32)
    require_equal(softmax(x), trial.tensor([[0.5, 0.5], [0.5, 0.5], [1, 0]], FP32))


def other_dimensions(trial: Trial, dim: int) -> None:
    compare(trial, trial.normal(5, 33, 12, dtype=FP32), dim)


def views(trial: Trial) -> None:
    x = trial.normal(6, 4, 100, dtype=BF16)
    for view in (x.flatten()[1:1201].view(12, 100), x[:, :, 3:70], x[:, 1:3], x[..., ::2], x[:1].expand(3, 4, 100)):
        compare(trial, view)


def empty_and_scalar(trial: Trial) -> None:
    for shape in ((0, 5), (5, 0), ()):
        compare(trial, trial.normal(*shape, dtype=FP32))


def beyond_32_bits(trial: Trial) -> None:
    row = trial.normal(1, 1024, dtype=BF16)
    x = torch.zeros(2**21 + 1, 1024, dtype=BF16, device=trial.device)
    x[-1:] = row
    require_equal(softmax(x)[-1:], compare(trial, row))


CASES = Cases("softmax")
_WIDTHS = (1, 3, 32, 128, 255, 1025, 4096, 50257)
for _width, _dtype in zip(_WIDTHS, itertools.cycle((BF16, FP16)), strict=False):
    CASES.add(random, dtype=_dtype, rows=70 if _width < 1000 else 3, width=_width)
for _width in (3, 100, 1025, 40001):
    CASES.add(random, dtype=FP32, rows=70 if _width < 1000 else 3, width=_width)
CASES.add(random, dtype=FP32, rows=1, width=2**20)
CASES.add(random, dtype=BF16, rows=9, width=333, cast=FP32)
CASES.add(random, dtype=FP32, rows=9, width=333, cast=FP16)
CASES.add(non_finite_rows, dtype=BF16, width=77)
CASES.add(non_finite_rows, dtype=FP32, width=40000)
CASES.add(huge_values)
CASES.add(other_dimensions, dim=0)
CASES.add(other_dimensions, dim=1)
CASES.add(views)
CASES.add(empty_and_scalar)

for _dtype, _width in itertools.product(FLOATS, (*_WIDTHS, 128256)):
    CASES.add(random, Scale.FULL, dtype=_dtype, rows=19, width=_width)
CASES.add(random, Scale.GPU, dtype=BF16, rows=1000, width=50257)
CASES.add(beyond_32_bits, Scale.GPU)
