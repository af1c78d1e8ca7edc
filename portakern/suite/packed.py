"""The cases of packed weights, and of experts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from portakern import reference
from portakern.ops.checks import FLOATS
from portakern.ops.int8 import grouped_linear, int8_linear, quantize
from portakern.reference.packed import dequantized
from portakern.suite.accuracy import Mismatch, error_share, require_equal
from portakern.suite.case import Cases, Scale, Trial
from portakern.suite.int8_linear import on_the_grid
from portakern.weights import Int8Weight, PackedWeight, packing

FP16, BF16, FP32 = FLOATS


def random_weight(trial: Trial, kind: str, *shape: int, largest: float = 0.25) -> PackedWeight:
    """Any codes, with scales that let the elements reach about that size."""
    block, K = packing.TYPES[kind], shape[-1]
    values = trial.integers(*shape[:-1], K * block.bits // 8, low=0, high=255, dtype=torch.uint8)
    headers = trial.integers(*shape[:-1], K // block.elements, len(block.header), low=0, high=255, dtype=torch.uint8)
    for at, most in block.halves.items():
        halves = trial.normal(*headers.shape[:-1], 1, dtype=FP32, scale=largest / most).clamp(-65504, 65504)
        headers[..., at : at + 2] = halves.half().view(torch.uint8)
    if not block.halves:
        headers.copy_(headers % 3 + 123 + round(torch.tensor(largest).log2().item()))
    scales = headers.flatten(-2)
    return PackedWeight(values, scales, K, kind, bool(packing.may_exceed_fp16(scales, block)))


def decoding(trial: Trial, kind: str, K: int = 768) -> None:
    """With usual scales, subnormal ones, the largest, and a row of zeros."""
    for largest in (0.25, 2e-5, 1e9):
        weight = random_weight(trial, kind, 2, 3, K, largest=largest)
        weight.values[0, 0], weight.scales[0, 0] = 0, 0
        require_equal(weight.dequantize(), dequantized(weight).float())


def packed_linear(
    trial: Trial, kind: str, M: int, N: int = 74, K: int = 512, dtype: torch.dtype = BF16, gradients: bool = False,
    **options: Any,
) -> None:  # fmt: skip
    weight, compare = random_weight(trial, kind, N, K), trial.compare_gradients if gradients else trial.compare
    compare(int8_linear, trial.normal(M, K, dtype=dtype), weight, trial.normal(N, dtype=dtype), **options)


def _on_the_grid(trial: Trial, *shape: int) -> PackedWeight:
    """Weights whose rotation lies far from every tie: one element in each 128, all the same but for their signs."""
    weight = random_weight(trial, "Q8_0", *shape)
    codes = weight.values.view(torch.int8)
    codes.copy_((codes | 1).sign() * (torch.arange(shape[-1], device=trial.device) % 128 == 5))
    weight.scales.view(FP16).copy_(weight.scales.view(FP16)[..., :1].clone())
    return weight


def many_rows(trial: Trial, M: int = 260, N: int = 16, K: int = 1024) -> None:
    trial.compare_gradients(int8_linear, on_the_grid(trial, M, K, BF16), _on_the_grid(trial, N, K))


def rounded_for_many_rows(trial: Trial, kind: str, M: int = 260, N: int = 40, K: int = 1024) -> None:
    x, weight = trial.normal(M, K, dtype=BF16), random_weight(trial, kind, N, K)
    _loses_what_the_reference_does(trial, x, weight)


def _loses_what_the_reference_does(trial: Trial, x: torch.Tensor, weight: PackedWeight) -> None:
    """A value near a tie may round either way. So the two errors differ by element, but have the same size."""
    truth = x.double() @ dequantized(weight).T
    ours, twins = ((linear(x, weight) - truth).norm() for linear in (int8_linear, reference.int8_linear))
    trial.within((ours / twins).item() / 1.1)


def beyond_fp16(trial: Trial, kind: str, M: int, **options: Any) -> None:
    """The weights do not fit fp16, but the results do."""
    x, weight = trial.normal(M, 256, dtype=FP16, scale=2e-4), random_weight(trial, kind, 40, 256, largest=2e5)
    if dequantized(weight).abs().max() < 65504:
        raise Mismatch("these weights fit fp16")
    truth = x.double() @ dequantized(weight).T
    trial.within(error_share(int8_linear(x, weight, activations="float"), truth, truth.half()))
    _loses_what_the_reference_does(trial, x, weight)


def misaligned(trial: Trial, M: int) -> None:
    x, weight = trial.normal(M, 256, dtype=BF16), random_weight(trial, "Q4_K", 40, 256)
    values, scales = (torch.nn.functional.pad(part, (1, 2))[:, 1:-2] for part in (weight.values, weight.scales))
    require_equal(int8_linear(x, replace(weight, values=values, scales=scales)), int8_linear(x, weight))


def _experts(trial: Trial, kind: str, E: int, N: int, K: int) -> Int8Weight | PackedWeight:
    if kind in packing.TYPES:
        return random_weight(trial, kind, E, N, K)
    return quantize(
        trial.normal(E, N, K, dtype=FP32, scale=K**-0.5),
        block=32 if kind == "blocks" else None,
        rotate=kind == "rotated",
    )


def experts(
    trial: Trial, kind: str, total: int, offsets: Sequence[int], N: int = 42, K: int = 256, dtype: torch.dtype = BF16,
    gradients: bool = False, index: torch.dtype = torch.int32, **options: Any,
) -> None:  # fmt: skip
    """Rows that belong to no expert are NaN, and must not matter."""
    weight, bias = _experts(trial, kind, len(offsets) - 1, N, K), trial.normal(len(offsets) - 1, N, dtype=dtype)
    x = on_the_grid(trial, total, K, dtype) if kind == "rotated" else trial.normal(total, K, dtype=dtype)
    if not gradients:
        x[: max(offsets[0], 0)] = x[max(offsets) :] = torch.nan
    compare = trial.compare_gradients if gradients else trial.compare
    compare(grouped_linear, x, weight, trial.tensor(offsets, index), bias, **options)


def routed(trial: Trial, kind: str, E: int, total: int, N: int = 16, K: int = 256, **options: Any) -> None:
    counts = trial.integers(total, low=0, high=E - 1, dtype=torch.int64).bincount(minlength=E)
    experts(trial, kind, total, [0, *itertools.accumulate(counts.tolist())], N, K, **options)


def experts_with_many_rows(trial: Trial, N: int = 24, K: int = 1024) -> None:
    x, offsets = on_the_grid(trial, 530, K, BF16), trial.tensor([0, 391, 520], torch.int32)
    trial.compare(grouped_linear, x, _on_the_grid(trial, 2, N, K), offsets)


def empty_experts(trial: Trial) -> None:
    for kind, total in itertools.product(("Q4_0", "rotated"), (0, 3, 40)):
        experts(trial, kind, total, [0, total], N=0, K=128)
        experts(trial, kind, total, [0], K=128)
        experts(trial, kind, 0, [0, 0, 0], K=128)


CASES = Cases("int8")
_USUAL = ("Q4_K", "Q6_K", "IQ4_XS")  # between them they use every part of the decoder
for _kind in packing.TYPES:
    _scale = Scale.QUICK if _kind in _USUAL else Scale.FULL
    CASES.add(decoding, _scale, kind=_kind)
    CASES.add(packed_linear, Scale.QUICK if _kind == "Q4_K" else Scale.FULL, kind=_kind, M=3, K=1280)
    CASES.add(packed_linear, Scale.QUICK if _kind == "Q6_K" else Scale.FULL, kind=_kind, M=70, gradients=True)
    CASES.add(rounded_for_many_rows, Scale.FULL, kind=_kind)
    CASES.add(packed_linear, Scale.GPU, kind=_kind, M=1, N=14001, K=4096)
CASES.add(decoding, kind="Q5_0", K=96)
CASES.add(packed_linear, Scale.FULL, kind="Q5_0", M=1, K=576, dtype=FP16)
CASES.add(packed_linear, Scale.FULL, kind="Q5_1", M=20, K=96, dtype=FP16, gradients=True)
CASES.add(rounded_for_many_rows, Scale.FULL, kind="Q5_0", K=1056)
CASES.add(rounded_for_many_rows, Scale.FULL, kind="Q4_0", N=3, K=33024)
for _mode, _M in itertools.product(("float", "row", "block", "15bit"), (2, 20)):
    CASES.add(packed_linear, Scale.FULL, kind="Q4_0", M=_M, dtype=FP32, activations=_mode)
CASES.add(packed_linear, Scale.FULL, kind="Q4_0", M=8, N=5, K=2048)
CASES.add(packed_linear, Scale.GPU, kind="Q4_K", M=64, N=14000, K=1024)
CASES.add(packed_linear, Scale.GPU, kind="Q4_K", M=1000, N=8000, K=1024, activations="float", gradients=True)
CASES.add(many_rows)
for _M in (1, 20):
    CASES.add(beyond_fp16, Scale.FULL, kind="Q4_0", M=_M)
    CASES.add(misaligned, Scale.FULL, M=_M)
CASES.add(beyond_fp16, Scale.FULL, kind="MXFP4", M=20)

CASES.add(experts, kind="Q4_0", total=9, offsets=(1, 1, 4, 3, 7), K=1024)
CASES.add(experts, kind="rotated", total=150, offsets=(0, 0, 131, 140), gradients=True)
for _kind, _total in itertools.product(("rotated", "rows", "blocks", "Q4_K"), (7, 100)):
    CASES.add(experts, Scale.FULL, kind=_kind, total=_total, offsets=(2, 5, 5, 3, _total - 1))
    CASES.add(experts, Scale.FULL, kind=_kind, total=_total, offsets=(-5, 0, 2**40, -(2**40)), index=torch.int64)
CASES.add(experts, Scale.FULL, kind="MXFP4", total=70, offsets=(3, 3, 69), dtype=FP32, gradients=True)
CASES.add(experts, Scale.FULL, kind="rotated", total=70, offsets=(0, 9, 70), dtype=FP16, activations="float")
CASES.add(routed, Scale.FULL, kind="Q4_0", E=70, total=40, K=1024)
CASES.add(routed, Scale.FULL, kind="rotated", E=64, total=300)
CASES.add(experts_with_many_rows, Scale.FULL)
CASES.add(empty_experts, Scale.FULL)
for _kind, _total in itertools.product(("rotated", "Q4_K"), (8, 256, 8000)):
    CASES.add(routed, Scale.GPU, kind=_kind, E=128, total=_total, N=520, K=1024)
