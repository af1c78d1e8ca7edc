"""The cases of softmax, log-softmax and cross-entropy."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from portakern import reference
from portakern.ops import checks
from portakern.ops.checks import FLOATS
from portakern.ops.softmax import cross_entropy, log_softmax, softmax
from portakern.suite.accuracy import error_share, relative_error_share, require_equal
from portakern.suite.case import Cases, Scale, Trial, widened

FP16, BF16, FP32 = FLOATS


def compare(trial: Trial, x: torch.Tensor, dim: int = -1, dtype: torch.dtype | None = None, **options: Any) -> Any:
    ours, baseline = softmax(x, dim, dtype, **options), reference.softmax(x, dim, dtype, **options)
    truth = reference.softmax(x.to(dtype or x.dtype).double(), dim, **widened(options))
    trial.within(error_share(ours, truth, baseline))
    trial.within(relative_error_share(ours, truth, baseline), "the relative error")
    return ours


def random(trial: Trial, dtype: torch.dtype, rows: int, width: int, cast: torch.dtype | None = None) -> None:
    compare(trial, trial.normal(rows, width, dtype=dtype, scale=3), dtype=cast)


def gradients(
    trial: Trial, dtype: torch.dtype, shape: tuple[int, ...], dim: int = -1, log: bool = False, cast: Any = None
) -> None:
    trial.compare_gradients(log_softmax if log else softmax, trial.normal(*shape, dtype=dtype, scale=3), dim, cast)


def non_finite_rows(trial: Trial, dtype: torch.dtype, width: int, log: bool = False) -> None:
    x = trial.normal(7, width, dtype=dtype)
    x[1, width // 2], x[2, 0], x[3], x[5, :-1], x[6, 1:] = torch.inf, torch.nan, -torch.inf, -torch.inf, -torch.inf
    ours = trial.compare(log_softmax, x) if log else compare(trial, x)
    require_equal(ours.isnan(), x.float().softmax(-1).isnan())


def huge_values(trial: Trial) -> None:
    x = trial.tensor([[1e8, 1e8], [-3e38, -3e38], [3e38, -3e38]], FP32)
    require_equal(softmax(x), trial.tensor([[0.5, 0.5], [0.5, 0.5], [1, 0]], FP32))
    require_equal(log_softmax(x[:2]), trial.tensor([[-math.log(2)] * 2] * 2, FP32))


def causal(trial: Trial, dtype: torch.dtype, Tq: int, Tk: int, dim: int = -1) -> None:
    """What is hidden may hold anything, in the input and in the gradient."""
    x = trial.normal(2, Tq, Tk, dtype=dtype, scale=8)
    hidden = torch.ones(Tq, Tk, dtype=torch.bool, device=x.device).triu(Tk - Tq + 1)
    x.masked_fill_(hidden, torch.nan)
    compare(trial, x, dim, scale=0.3, causal=True)
    trial.compare_gradients(softmax, x, dim, scale=0.3, causal=True)
    y, upstream = softmax(x.requires_grad_(), dim, scale=0.3, causal=True), trial.normal(2, Tq, Tk, dtype=dtype)
    spoilt = upstream.masked_fill(hidden, torch.inf)
    require_equal(*(torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in (upstream, spoilt)))


def masked(
    trial: Trial, dtype: torch.dtype, width: int, kind: torch.dtype, causal: bool = False, dim: int = -1
) -> None:
    """One row sees nothing, and one only its end. A float mask gets a gradient."""
    x, shows = trial.normal(2, 3, 5, width, dtype=dtype, scale=3), trial.normal(2, 1, 5, width, dtype=FP32) > -0.5
    shows[0, 0, 1], shows[1, 0, 4, :-2] = False, False
    x.masked_fill_(~shows, torch.nan)
    mask = shows if kind == torch.bool else trial.normal(*shows.shape, dtype=kind).masked_fill(~shows, -torch.inf)
    options: dict[str, Any] = {"scale": -0.7, "causal": causal, "mask": mask}
    compare(trial, x, dim, **options)
    trial.compare_gradients(softmax, x, dim, wrt=() if kind == torch.bool else ("mask",), **options)


def shared_mask(trial: Trial, rows: int, width: int) -> None:
    """So many rows share the mask that its gradient is summed in parts."""
    x, mask = trial.normal(rows, width, dtype=FP32), trial.normal(width, dtype=FP32)
    trial.compare_gradients(softmax, x, wrt=("mask",), mask=mask)


def only_minus_infinity_hides(trial: Trial) -> None:
    x, least = trial.tensor([[0, 0], [1, 2], [-torch.inf, 0]], FP32), torch.finfo(FP32).min
    mask = trial.tensor([[least, least], [-torch.inf, -torch.inf], [0, -torch.inf]], FP32)
    require_equal(softmax(x, mask=mask), trial.tensor([[0.5, 0.5], [0, 0], [torch.nan, 0]], FP32))


def other_dimensions(trial: Trial, dim: int, shape: tuple[int, ...] = (5, 33, 12)) -> None:
    compare(trial, trial.normal(*shape, dtype=FP32), dim)


def strips(trial: Trial, dtype: torch.dtype, shape: tuple[int, int, int]) -> None:
    """Along the middle, where neighbouring rows fill vectors. What one row holds must not reach the next."""
    x, shows = trial.normal(*shape, dtype=dtype, scale=3), trial.normal(*shape[1:], dtype=FP32) > -0.5
    trial.compare_gradients(log_softmax, x, 1)
    x[0, :, 0], x[0, 0, 1], x[-1, :-1, 2], shows[:, 3] = -torch.inf, torch.nan, -torch.inf, False
    compare(trial, x, 1)
    compare(trial, x, 1, mask=shows, scale=0.5)


def views(trial: Trial) -> None:
    x = trial.normal(6, 4, 100, dtype=BF16)
    for view in (x.flatten()[1:1201].view(12, 100), x[:, :, 3:70], x[:, 1:3], x[..., ::2], x[:1].expand(3, 4, 100)):
        compare(trial, view)


def empty_and_scalar(trial: Trial) -> None:
    for shape in ((0, 5), (5, 0), ()):
        compare(trial, trial.normal(*shape, dtype=FP32))


def beyond_32_bits(trial: Trial, width: int) -> None:
    row, rows = trial.normal(1, width, dtype=BF16), 2**31 // width + 2
    x = torch.zeros(rows, width, dtype=BF16, device=trial.device)
    x[-1:] = row
    truth, baseline = reference.softmax(row.double()), reference.softmax(row)
    trial.within(relative_error_share(softmax(x)[-1:], truth, baseline))
    target = torch.zeros(rows, dtype=torch.int64, device=trial.device)
    losses = [reference.cross_entropy(logits, target[:1], reduction="none") for logits in (row.double(), row)]
    trial.within(error_share(cross_entropy(x, target, reduction="none")[-1:], *losses))


def loss(trial: Trial, dtype: torch.dtype, N: int, V: int, index: torch.dtype = torch.int64, **options: Any) -> None:
    target = trial.integers(N, low=0, high=V - 1, dtype=index)
    target[1::3], target[-1] = options.get("ignore_index", -100), V - 1
    trial.compare_gradients(cross_entropy, trial.normal(N, V, dtype=dtype, scale=3), target, **options)


def loss_of_views(trial: Trial) -> None:
    logits, target = trial.normal(40, 304, dtype=BF16), trial.integers(80, low=0, high=39, dtype=torch.int64)
    trial.compare_gradients(cross_entropy, logits[:, :301], target[::2])
    trial.compare_gradients(cross_entropy, logits.T[:80], target)


def loss_of_nothing(trial: Trial) -> None:
    """With every target ignored, or no rows at all, torch's mean is NaN and its gradient zero."""
    for rows, reduction in itertools.product((4, 0), ("mean", "sum", "none")):
        logits = trial.normal(rows, 301, dtype=BF16).requires_grad_()
        target = trial.tensor([-100] * rows, torch.int64)
        ours = cross_entropy(logits, target, reduction=reduction)
        require_equal(ours, torch.nn.functional.cross_entropy(logits.float(), target, reduction=reduction))
        require_equal(torch.autograd.grad(ours.sum(), logits)[0], torch.zeros_like(logits))


def wrong_targets(trial: Trial) -> None:
    if checks.reads_indices():
        return
    target = trial.tensor([3, 301, -1, 2**40, 7], torch.int64)
    (gradient,) = trial.compare_gradients(cross_entropy, trial.normal(5, 301, dtype=BF16), target, reduction="none")
    require_equal(gradient.isnan().all(1), trial.tensor([False, True, True, True, False], torch.bool))


def loss_that_is_nearly_all_smoothing(trial: Trial) -> None:
    """The target's gradient is then 1 - smoothing, of which a smoothing rounded to fp32 leaves few bits."""
    logits, target = trial.normal(3, 4000, dtype=FP32) / 100, trial.integers(3, low=0, high=3999, dtype=torch.int64)
    trial.compare_gradients(cross_entropy, logits, target, reduction="sum", label_smoothing=0.99)


def loss_of_offset_logits(trial: Trial) -> None:
    logits, target = trial.normal(6, 1000, dtype=FP32) + 1e5, trial.integers(6, low=0, high=999, dtype=torch.int32)
    trial.compare_gradients(cross_entropy, logits, target, reduction="none", label_smoothing=0.2)


CASES = Cases("softmax")
_WIDTHS = (1, 3, 32, 128, 255, 1025, 4096, 50257)
for _width, _dtype in zip(_WIDTHS, itertools.cycle((BF16, FP16)), strict=False):
    CASES.add(random, dtype=_dtype, rows=70 if _width < 1000 else 3, width=_width)
for _width in (3, 1025, 40001):
    CASES.add(random, dtype=FP32, rows=70 if _width < 1000 else 3, width=_width)
CASES.add(random, dtype=FP32, rows=1, width=2**20)
CASES.add(random, dtype=FP32, rows=9, width=333, cast=FP16)
CASES.add(gradients, dtype=BF16, shape=(3, 50257))
CASES.add(gradients, dtype=FP16, shape=(9, 333), log=True, cast=FP32)
CASES.add(gradients, dtype=FP32, shape=(2, 700, 35), dim=1, log=True)
CASES.add(non_finite_rows, dtype=BF16, width=77)
CASES.add(non_finite_rows, dtype=FP32, width=40000)
CASES.add(huge_values)
CASES.add(causal, dtype=FP16, Tq=70, Tk=67)
CASES.add(masked, dtype=BF16, width=72, kind=torch.bool)
CASES.add(masked, dtype=FP32, width=45, kind=FP32, causal=True)
CASES.add(shared_mask, rows=50, width=5)
CASES.add(shared_mask, rows=1101, width=5)
CASES.add(only_minus_infinity_hides)
CASES.add(other_dimensions, dim=0)
CASES.add(other_dimensions, dim=1)
CASES.add(other_dimensions, dim=1, shape=(2, 200, 40))
CASES.add(views)
CASES.add(empty_and_scalar)
CASES.add(loss, dtype=FP16, N=4, V=50257, index=torch.int32, label_smoothing=0.1, reduction="sum", ignore_index=5)
CASES.add(loss, dtype=BF16, N=300, V=301)
CASES.add(loss_of_nothing)
CASES.add(loss_that_is_nearly_all_smoothing)
CASES.add(wrong_targets)

for _dtype, _width in itertools.product(FLOATS, (*_WIDTHS, 33, 8201, 128256)):
    CASES.add(random, Scale.FULL, dtype=_dtype, rows=19, width=_width)
for _dtype, _log, _width in zip(itertools.cycle(FLOATS), itertools.cycle((False, True)), (*_WIDTHS, 33, 128256)):
    CASES.add(gradients, Scale.FULL, dtype=_dtype, shape=(5, _width), log=_log)
CASES.add(gradients, Scale.FULL, dtype=FP32, shape=(1, 600001))
CASES.add(gradients, Scale.FULL, dtype=FP32, shape=(9, 333), cast=BF16)
CASES.add(gradients, Scale.FULL, dtype=BF16, shape=(9000, 5), dim=0)
CASES.add(other_dimensions, Scale.FULL, dim=1, shape=(9, 3000, 40))
for _dtype, _shape in zip(
    itertools.cycle(FLOATS), ((3, 2, 2056), (2, 1000, 40), (70, 128, 4), (2, 21, 136), (3, 2100, 48))
):
    CASES.add(strips, Scale.FULL, dtype=_dtype, shape=_shape)
CASES.add(non_finite_rows, Scale.FULL, dtype=FP16, width=77, log=True)
for _dim, (_Tq, _Tk) in itertools.product((0, 1, 2), ((37, 20), (20, 37))):
    CASES.add(causal, Scale.FULL, dtype=FP32, Tq=_Tq, Tk=_Tk, dim=_dim)
CASES.add(causal, Scale.FULL, dtype=BF16, Tq=3, Tk=70001)
CASES.add(causal, Scale.FULL, dtype=BF16, Tq=1, Tk=1)
for _kind, _width, _dim in ((torch.bool, 40001, -1), (FP32, 64, -1), (FP16, 33, 2)):
    CASES.add(masked, Scale.FULL, dtype=FP16, width=_width, kind=_kind, dim=_dim)
CASES.add(loss, Scale.FULL, dtype=FP32, N=20000, V=3)
CASES.add(loss, Scale.FULL, dtype=FP32, N=1, V=300000, reduction="none", label_smoothing=1.0)
CASES.add(loss_of_views, Scale.FULL)
CASES.add(loss_of_offset_logits, Scale.FULL)

for _rows, _width in ((1000, 50257), (300, 128256), (40, 1000003), (1, 2**24 + 1)):
    CASES.add(gradients, Scale.GPU, dtype=BF16, shape=(_rows, _width))
CASES.add(causal, Scale.GPU, dtype=BF16, Tq=2100, Tk=9000)
CASES.add(loss, Scale.GPU, dtype=BF16, N=1000, V=50257)
CASES.add(loss, Scale.GPU, dtype=BF16, N=2, V=2**22)
CASES.add(beyond_32_bits, Scale.GPU, width=1024)
CASES.add(beyond_32_bits, Scale.GPU, width=50257)
