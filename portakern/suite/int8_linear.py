"""The cases of quantising, and of linear layers on int8 weights."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern import reference
from portakern.ops.checks import FLOATS
from portakern.ops.int8 import int8_linear, quantize
from portakern.reference.int8 import rotated
from portakern.suite.accuracy import Mismatch, error_share, require_equal
from portakern.suite.case import Cases, Scale, Trial

FP16, BF16, FP32 = FLOATS


def quantising(trial: Trial, K: int, block: int | None = None, dtype: torch.dtype = FP32) -> None:
    """With ties, a row and a block of zeros, and a transposed view."""
    w = trial.normal(K, 5, dtype=dtype).T
    w[1], w[2, :128] = 0, 0
    w[3] = torch.arange(K, device=trial.device) % 7 - 2.5
    w[3, ::16] = 127
    for matrix in (w, w.contiguous()):
        ours, expected = quantize(matrix, block=block), reference.quantize(matrix, block=block)
        require_equal(ours.scales, expected.scales)
        require_equal(ours.values, expected.values)
    require_equal(ours.dequantize(), ours.values[:, :K] * ours.scales.repeat_interleave(block or K, 1)[:, :K])


def rotating(trial: Trial, K: int) -> None:
    """Rounding in the rotation may tip a value that lies within a thousandth of a step of a tie."""
    w = trial.normal(5, K, dtype=BF16)
    ours = quantize(w, rotate=True)
    trial.within((ours.values - rotated(w.double()) / ours.scales).abs().max().item() / 0.501)
    stood_for = [rotated(ours.values * ours.scales.to(dtype))[:, :K] for dtype in (torch.float64, FP32)]
    trial.within(error_share(ours.dequantize(), stood_for[0], stood_for[1]))


def on_the_grid(trial: Trial, M: int, K: int, dtype: torch.dtype) -> torch.Tensor:
    """Activations whose rotation lies far from every tie, so that all implementations round it alike."""
    whole = trial.integers(M, K, low=-60, high=60).float()
    whole[:, ::32] = 127
    return (rotated(whole) / 64).to(dtype)


def linear(
    trial: Trial, M: int = 70, N: int = 74, K: int = 200, dtype: torch.dtype = BF16, weight_block: int | None = None,
    rotate: bool = False, gradients: bool = False, **options: Any,
) -> None:  # fmt: skip
    weight = quantize(trial.normal(N, K, dtype=FP32, scale=K**-0.5), block=weight_block, rotate=rotate)
    x = on_the_grid(trial, M, K, dtype) if rotate else trial.normal(M, K, dtype=dtype)
    compare = trial.compare_gradients if gradients else trial.compare
    compare(int8_linear, x, weight, trial.normal(N, dtype=dtype), **options)


def _relative_error(x: torch.Tensor, w: torch.Tensor, rotate: bool = False, **options: Any) -> float:
    truth = x.double() @ w.double().T
    return ((int8_linear(x, quantize(w, rotate=rotate), **options) - truth).norm() / truth.norm()).item()


def outlier_channel(trial: Trial, most: float, **options: Any) -> None:
    x = trial.normal(64, 512, dtype=BF16)
    x[:, 7] *= 100
    trial.within(_relative_error(x, trial.normal(64, 512, dtype=BF16), **options) / most)


def largest_planes(trial: Trial) -> None:
    for M in (2, 9):
        ones = trial.tensor(torch.ones(M, 4096), BF16)
        require_equal(int8_linear(ones, quantize(ones), activations="15bit"), trial.tensor([[4096] * M] * M, BF16))


def alone_as_in_a_batch(trial: Trial, K: int) -> None:
    """Few rows have a kernel of their own. By default its sums are exact too, so a token's bits do not change."""
    x, bias = trial.normal(200, K, dtype=BF16), trial.normal(37, dtype=BF16)
    weight = quantize(trial.normal(37, K, dtype=BF16), rotate=True)
    require_equal(int8_linear(x[5:6], weight, bias), int8_linear(x, weight, bias)[5:6])


def near_the_top_of_fp16(trial: Trial, M: int = 3, **options: Any) -> None:
    x = trial.tensor(torch.full((M, 256), 60000.0), FP16)
    trial.within(_relative_error(x, trial.normal(20, 256, dtype=FP16, scale=1e-4) + 1e-3, **options) / 0.015)


def zeros_and_nan(trial: Trial, M: int = 70, rotate: bool = False, **options: Any) -> None:
    x, w = trial.normal(M, 256, dtype=BF16), trial.normal(74, 256, dtype=BF16)
    x[1], x[2, :128], w[3] = 0, 0, 0
    weight = quantize(w, rotate=rotate)
    expected = int8_linear(x, weight, **options)
    if expected[1].any() or expected[:, 3].any() or not expected.isfinite().all():
        raise Mismatch("a token or a weight row of zeros must give zeros")
    x[5, 200] = expected[5] = torch.nan
    require_equal(int8_linear(x, weight, **options), expected)


def empty_layers(trial: Trial) -> None:
    for M, N, K in ((0, 74, 200), (70, 0, 200), (70, 74, 0), (1, 0, 200), (1, 74, 0)):
        weight = quantize(trial.normal(N, K, dtype=FP32))
        for mode in (None, "float"):
            x, bias = trial.normal(M, K, dtype=BF16), trial.normal(N, dtype=BF16)
            trial.compare(int8_linear, x, weight, bias, activations=mode)


CASES = Cases("int8")
CASES.add(quantising, K=200)
CASES.add(quantising, K=300, block=32, dtype=BF16)
CASES.add(quantising, Scale.FULL, K=20000, dtype=FP16)
CASES.add(quantising, Scale.FULL, K=33000, dtype=BF16)
CASES.add(quantising, Scale.FULL, K=5000, block=128)
CASES.add(rotating, K=576)
CASES.add(rotating, K=1100)
CASES.add(linear, gradients=True)
CASES.add(linear, K=256, rotate=True, gradients=True)
CASES.add(linear, activations="15bit")
CASES.add(linear, M=11, N=30, K=2100, block=32, weight_block=32, dtype=FP16)
CASES.add(linear, activations="float", rotate=True, K=256, gradients=True)
CASES.add(linear, Scale.FULL, activations="float", weight_block=32, dtype=FP32)
CASES.add(linear, Scale.FULL, M=300, activations="float", weight_block=128, dtype=FP16)
CASES.add(linear, M=1, N=75, K=8320, rotate=True)
CASES.add(linear, M=3, N=31, K=2100, block=32, weight_block=32, dtype=FP16)
CASES.add(linear, M=2, N=41, K=2500, activations="float")
CASES.add(linear, Scale.FULL, M=1, N=5, K=20000, activations="row", dtype=FP32)
CASES.add(linear, Scale.FULL, M=1, N=70, K=1024, activations="float", rotate=True, weight_block=128)
CASES.add(linear, Scale.FULL, M=7, N=70, K=2040, activations="15bit", weight_block=128)
CASES.add(linear, Scale.GPU, M=4, N=14001, K=4096, rotate=True)
CASES.add(linear, Scale.GPU, M=2500, N=3000, K=1024, activations="float", rotate=True)
CASES.add(linear, M=5, N=171)
CASES.add(alone_as_in_a_batch, K=256)
CASES.add(linear, Scale.FULL, dtype=FP32, weight_block=32, gradients=True)
for _mode, _block in itertools.product(("row", "block", "15bit"), (None, 32, 128)):
    CASES.add(linear, Scale.FULL, M=130, N=200, K=576, activations=_mode, weight_block=_block)
for _block in (None, 128):
    CASES.add(linear, Scale.FULL, M=130, N=200, K=2400, block=32, weight_block=_block)
CASES.add(linear, Scale.FULL, M=20, N=300, K=576, activations="block", weight_block=32)
CASES.add(linear, Scale.GPU, M=2040, N=14000, K=512, block=32, weight_block=32)
for _mode, _most in (("row", 0.07), ("block", 0.04), ("15bit", 0.012)):
    CASES.add(outlier_channel, activations=_mode, most=_most)
    CASES.add(zeros_and_nan, activations=_mode)
    CASES.add(near_the_top_of_fp16, Scale.FULL, activations=_mode)
    CASES.add(linear, Scale.GPU, M=2500, N=3000, K=1024, activations=_mode, gradients=True)
CASES.add(outlier_channel, rotate=True, most=0.015)
CASES.add(zeros_and_nan, rotate=True)
CASES.add(zeros_and_nan, M=6, rotate=True)
CASES.add(near_the_top_of_fp16, rotate=True)
CASES.add(near_the_top_of_fp16, Scale.FULL, M=70, rotate=True)
CASES.add(near_the_top_of_fp16, Scale.FULL, M=70, rotate=True, activations="float")
CASES.add(largest_planes)
CASES.add(empty_layers)
