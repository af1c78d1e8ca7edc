"""The chunked inverse's cases."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern import reference
from portakern.ops import checks
from portakern.ops.checks import FLOATS
from portakern.ops.inverse import chunked_inverse
from portakern.suite.accuracy import last_place, require_equal
from portakern.suite.case import Cases, Scale, Trial

FP16, BF16, FP32 = FLOATS


def compare(trial: Trial, a: torch.Tensor, **options: Any) -> Any:
    return trial.compare(chunked_inverse, a, factor=4, **options)


def contiguous(trial: Trial, C: int, dtype: torch.dtype = FP32, count: int = 3) -> None:
    compare(trial, trial.normal(count, C, C, dtype=dtype, scale=C**-0.5))


def bsnd(trial: Trial, C: int, T: int, dtype: torch.dtype = FP32, out_dtype: torch.dtype | None = None) -> None:
    compare(trial, trial.normal(2, T, 3, C, dtype=dtype, scale=C**-0.5), layout="bsnd", out_dtype=out_dtype)


def gradients(
    trial: Trial, C: int, T: int, dtype: torch.dtype = FP32, out_dtype: torch.dtype | None = None, upper: bool = False
) -> None:
    a = trial.normal(2, T, 2, C, dtype=dtype, scale=C**-0.5)
    trial.compare_gradients(chunked_inverse, a, factor=4, layout="bsnd", upper=upper, out_dtype=out_dtype)


def gradient_of_a_sum(trial: Trial) -> None:
    """The upstream gradient is one number, with strides of zero."""
    a = trial.normal(2, 3, 2, 20, 20, dtype=FP32, scale=0.2).transpose(0, 1).requires_grad_()
    x = chunked_inverse(a)
    require_equal(*(torch.autograd.grad(y, a, torch.ones_like(y), retain_graph=True)[0] for y in (x.sum(), x)))


def packed(
    trial: Trial, C: int, offsets: tuple[int, ...], index: torch.dtype = torch.int32, upper: bool = False
) -> None:
    a = trial.normal(1, 200, 3, C, dtype=FP32, scale=C**-0.5)
    a[:, : offsets[0]], a[:, offsets[-1] :] = torch.nan, torch.nan
    options: dict[str, Any] = {"layout": "bsnd", "upper": upper, "cu_seqlens": trial.tensor(offsets, index)}
    trial.compare_gradients(chunked_inverse, a, factor=4, **options)


def wrong_offsets(trial: Trial) -> None:
    """Those past the ends are clamped, and no others lead outside the tensors, as the guards show."""
    a = trial.normal(1, 100, 2, 64, dtype=FP32, scale=0.1)
    if checks.reads_indices():
        return
    compare(trial, a, layout="bsnd", cu_seqlens=trial.tensor([-5, 30, 2**31 - 1], torch.int32))
    chunked_inverse(a, layout="bsnd", cu_seqlens=trial.tensor([90, -(2**31), 500, 3, 99, 0], torch.int32))


def every_size(trial: Trial, upper: bool) -> None:
    for C in range(1, 129):
        compare(trial, trial.normal(1, C + C // 2, 1, C, dtype=FP32, scale=C**-0.5), layout="bsnd", upper=upper)


def two_by_two(trial: Trial) -> None:
    require_equal(chunked_inverse(trial.tensor([[0, 0], [2, 0]], FP32)), trial.tensor([[1, 0], [-2, 1]], FP32))


def near_identical_keys(trial: Trial, C: int, dtype: torch.dtype) -> None:
    """The powers of this triangle are astronomically large, though its inverse is tame."""
    a = trial.tensor(torch.full((C, C), 0.9), dtype)
    truth = reference.chunked_inverse(a.double())
    allowed = truth.cpu().abs().apply_(lambda x: 1e-6 + last_place(x, dtype)).to(a.device)
    trial.within(((chunked_inverse(a) - truth).abs() / allowed).max().item())


def ignores_the_rest(trial: Trial, C: int, upper: bool = False) -> None:
    a = trial.normal(2, C, C, dtype=FP32, scale=0.1)
    spoilt = a + (torch.tril if upper else torch.triu)(torch.full_like(a, torch.nan))
    require_equal(chunked_inverse(spoilt, upper=upper), compare(trial, a, upper=upper))


def views(trial: Trial) -> None:
    a = trial.normal(2, 3, 2, 32, 32, dtype=FP32, scale=0.2)
    for view in (a.mT, a.flatten()[1:2049].view(2, 32, 32), a[:, :2, :, :20, :20], a.transpose(0, 1)):
        compare(trial, view)


def empty(trial: Trial) -> None:
    compare(trial, trial.normal(0, 16, 16, dtype=FP32))
    compare(trial, trial.normal(2, 0, 3, 16, dtype=FP32), layout="bsnd")


def many_heads(trial: Trial) -> None:
    compare(trial, trial.normal(70, 16, 1000, 16, dtype=FP32, scale=0.25), layout="bsnd")


def beyond_32_bits(trial: Trial) -> None:
    chunk = trial.normal(1, 64, 64, dtype=BF16, scale=0.1)
    require_equal(chunked_inverse(chunk.repeat(2**19 + 1, 1, 1))[-1:], compare(trial, chunk))


CASES = Cases("inverse")
for _C in (1, 7, 16, 32, 50, 64, 128):
    CASES.add(contiguous, C=_C)
CASES.add(bsnd, C=16, T=40)
CASES.add(bsnd, C=32, T=33, dtype=FP16)
CASES.add(bsnd, C=64, T=100, dtype=BF16, out_dtype=FP32)
CASES.add(bsnd, C=128, T=150)
CASES.add(two_by_two)
for _C, _dtype in itertools.product((64, 128), FLOATS):
    CASES.add(near_identical_keys, Scale.QUICK if _dtype == FP32 else Scale.FULL, C=_C, dtype=_dtype)
CASES.add(ignores_the_rest, C=64)
CASES.add(ignores_the_rest, C=30)
CASES.add(ignores_the_rest, C=30, upper=True)
CASES.add(gradients, C=32, T=40)
CASES.add(gradients, C=32, T=45, upper=True)
CASES.add(gradient_of_a_sum)
CASES.add(packed, C=64, offsets=(0, 1, 1, 65, 200))
CASES.add(packed, C=64, offsets=(7, 71, 150))
CASES.add(wrong_offsets)
CASES.add(views)
CASES.add(empty)
for _C, _dtype in itertools.product((16, 32, 64, 128), (FP16, BF16)):
    CASES.add(contiguous, Scale.FULL, C=_C, dtype=_dtype, count=9)
for _dtype, _out_dtype in itertools.product(FLOATS, FLOATS):
    CASES.add(gradients, Scale.FULL, C=16, T=40, dtype=_dtype, out_dtype=_out_dtype)
for _upper in (False, True):
    CASES.add(every_size, Scale.FULL, upper=_upper)
    CASES.add(gradients, Scale.FULL, C=128, T=150, upper=_upper)
    CASES.add(gradients, Scale.FULL, C=50, T=77, dtype=BF16, upper=_upper)
    CASES.add(packed, Scale.FULL, C=13, offsets=(0, 1, 1, 65, 78, 78, 190), index=torch.int64, upper=_upper)
CASES.add(many_heads, Scale.GPU)
CASES.add(beyond_32_bits, Scale.GPU)
