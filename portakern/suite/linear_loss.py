"""The cases of linear cross-entropy."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern import reference
from portakern.ops import checks
from portakern.ops.checks import FLOATS
from portakern.ops.softmax import linear_cross_entropy
from portakern.suite.accuracy import Mismatch, error_share, require_equal
from portakern.suite.case import Cases, Scale, Trial, widened

FP16, BF16, FP32 = FLOATS


def inputs(trial: Trial, dtype: torch.dtype, N: int, K: int, V: int, ignored: int = -100) -> list[torch.Tensor]:
    """Logits have a deviation of 3, and a third of the rows are ignored."""
    target = trial.integers(N, low=0, high=V - 1, dtype=torch.int64)
    target[1::3], target[-1:] = ignored, V - 1
    return [trial.normal(N, K, dtype=dtype), trial.normal(V, K, dtype=dtype, scale=3 / max(K, 1) ** 0.5), target]


def linear(trial: Trial, dtype: torch.dtype, N: int, K: int, V: int, biased: bool = False, **options: Any) -> None:
    """What an ignored row holds has no effect."""
    x, weight, target = inputs(trial, dtype, N, K, V, options.get("ignore_index", -100))
    x[target == options.get("ignore_index", -100)] = torch.nan
    if biased:
        options |= {"bias": trial.normal(V, dtype=dtype), "wrt": ("bias",)}
    trial.compare_gradients(linear_cross_entropy, x, weight, target, **options)


def nearly_all_smoothing(trial: Trial) -> None:
    """With even logits, the target's gradient is then 1 - smoothing."""
    x, weight, target = inputs(trial, FP32, 3, 8, 2000)
    trial.compare_gradients(linear_cross_entropy, x / 300, weight, target, label_smoothing=0.99)


def far_logits(trial: Trial, dtype: torch.dtype) -> None:
    """Some rows are certain and some are wrong by hundreds, all lie far from zero, and a tile of classes is barred."""
    x, weight, target = inputs(trial, dtype, 30, 24, 600)
    x[::2] *= 40
    bias = trial.normal(600, dtype=FP32) - 300
    bias[256:512] = -torch.inf
    target[target > 0] %= 256
    target[:9] = (x[:9].float() @ weight.float().T + bias).argmax(1)
    trial.compare_gradients(linear_cross_entropy, x, weight, target, bias=bias, wrt=("bias",), reduction="none")


def small_terms(trial: Trial, dtype: torch.dtype) -> None:
    """Classes that no row has, and that all find unlikely, get a gradient that is right for its own size."""
    x, weight, target = inputs(trial, dtype, 40, 24, 300)
    x[:, 0], weight[:, 0], weight[200:, 0] = 1, 0, -12
    target[target > 0] %= 200
    given: Any = ((x, weight, target), {}, [trial.tensor(2.0**15, FP32)])  # as a loss scaler's
    sides = ((linear_cross_entropy, given), *((reference.linear_cross_entropy, g) for g in (widened(given), given)))
    ours, truth, baseline = (trial.gradients(function, (), *arguments)[1][200:] for function, arguments in sides)
    trial.within(error_share(ours, truth, baseline, 3))


def long_tail(trial: Trial, dtype: torch.dtype) -> None:
    """As in a trained head, the classes share a large part, which cancels only if every unlikely one is counted."""
    x, weight, target = inputs(trial, dtype, 6, 16, 40000)
    x[:, 0], weight[:, 0], bias = 0, 4, trial.tensor([16.0] * 3 + [0.0] * 39997, dtype)
    trial.compare_gradients(linear_cross_entropy, x / 4, weight, target % 3, bias=bias)


def frequent_classes(trial: Trial, N: int, K: int, V: int) -> None:
    """Every chunk adds to the same few rows of the weight's gradient, with the same sign."""
    x, weight, target = inputs(trial, BF16, N, K, V)
    trial.compare_gradients(linear_cross_entropy, x.abs(), weight / 8, target % 3)


def linear_views(trial: Trial) -> None:
    x, weight, target = inputs(trial, BF16, 40, 48, 70)
    bias = trial.normal(140, dtype=FP16)[::2]
    trial.compare_gradients(linear_cross_entropy, x[::2, 1:22], weight[:, 8:29], target[::2], bias=bias, wrt=("bias",))
    trial.compare_gradients(linear_cross_entropy, x[:1, :40].expand(40, 40), weight.T.contiguous().T[:, :40], target)


def linear_nothing(trial: Trial) -> None:
    """With every target ignored, or no rows at all, torch's mean is NaN and its gradients zero."""
    for rows, reduction in itertools.product((4, 0), ("mean", "sum", "none")):
        x, weight, target = inputs(trial, BF16, rows, 16, 40)
        learnt = [x.requires_grad_(), weight.requires_grad_(), trial.normal(40, dtype=BF16).requires_grad_()]
        ours = linear_cross_entropy(x, weight, target.fill_(-100), bias=learnt[2], reduction=reduction)
        require_equal(ours, torch.nn.functional.cross_entropy((x @ weight.T).float(), target, reduction=reduction))
        for gradient, tensor in zip(torch.autograd.grad(ours.sum(), learnt), learnt, strict=True):
            require_equal(gradient, torch.zeros_like(tensor))
    linear(trial, BF16, 5, 0, 40, biased=True)
    linear(trial, BF16, 5, 16, 1)


def linear_wrong_targets(trial: Trial, dtype: torch.dtype) -> None:
    if checks.reads_indices():
        return
    x, weight, _ = inputs(trial, dtype, 5, 16, 301)
    target = trial.tensor([3, 301, -1, 2**40, 7], torch.int64)
    dx, _ = trial.compare_gradients(linear_cross_entropy, x, weight, target, reduction="none")
    require_equal(dx.isnan().all(1), trial.tensor([False, True, True, True, False], torch.bool))


def linear_beyond_32_bits(trial: Trial) -> None:
    """The weight and its gradient have more than 2**31 elements. All classes but the last few are barred."""
    x, few, target = inputs(trial, BF16, 9, 4096, 40)
    weight = torch.zeros(2**19 + 40, 4096, dtype=BF16, device=trial.device)
    weight[-40:], bias = few, torch.zeros_like(weight[:, 0])
    bias[:-40] = -torch.inf
    upstream, moved = [trial.tensor(1.0, FP32)], torch.where(target < 0, target, target + 2**19)
    dx, dweight = trial.gradients(linear_cross_entropy, (), (x, weight, moved), {"bias": bias}, upstream)
    given: Any = ((x, few, target), {}, upstream)
    truth, baseline = (trial.gradients(reference.linear_cross_entropy, (), *g) for g in (widened(given), given))
    for three in zip((dx, dweight[-40:]), truth, baseline, strict=True):
        trial.within(error_share(*three, 3))
    if dweight[:-40].any():
        raise Mismatch("a barred class has a gradient")


CASES = Cases("softmax")
CASES.add(linear, dtype=BF16, N=270, K=72, V=301)
CASES.add(far_logits, dtype=BF16)
CASES.add(linear_nothing)
CASES.add(nearly_all_smoothing)
CASES.add(linear_wrong_targets, dtype=BF16)
CASES.add(small_terms, dtype=BF16)
CASES.add(linear_views)

CASES.add(linear, Scale.FULL, dtype=FP16, N=270, K=72, V=301, biased=True, softcap=4.0, label_smoothing=0.1)
CASES.add(linear, Scale.FULL, dtype=FP32, N=140, K=70, V=301, biased=True, reduction="sum", ignore_index=5)
CASES.add(linear, Scale.FULL, dtype=BF16, N=270, K=33, V=130, biased=True, reduction="none")
CASES.add(linear, Scale.FULL, dtype=BF16, N=5, K=264, V=1030, softcap=2.0)
for _dtype in FLOATS:
    CASES.add(linear, Scale.FULL, dtype=_dtype, N=7, K=16, V=50257, label_smoothing=0.2 * (_dtype != BF16))
for _dtype, _check in itertools.product((FP16, FP32), (far_logits, small_terms, long_tail, linear_wrong_targets)):
    CASES.add(_check, Scale.FULL, dtype=_dtype)
CASES.add(frequent_classes, Scale.FULL, N=1500, K=16, V=20)

for _dtype in FLOATS:
    CASES.add(linear, Scale.GPU, dtype=_dtype, N=2200, K=776, V=50257, biased=True)
CASES.add(linear, Scale.GPU, dtype=BF16, N=2200, K=2304, V=32000, softcap=30.0, reduction="none")
CASES.add(frequent_classes, Scale.GPU, N=8192, K=512, V=4000)
CASES.add(linear_beyond_32_bits, Scale.GPU)
