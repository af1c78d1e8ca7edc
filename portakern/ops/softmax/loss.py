"""Cross-entropy, which reads the logits once for the loss and once for its gradient."""

from __future__ import annotations

import operator
from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.ops.softmax import sweep
from portakern.runtime import arrays

_REDUCTIONS = ("mean", "sum", "none")
_ONE_BLOCK_ADDS, _TERMS_PER_BLOCK = 16384, 4096


def cross_entropy(
    logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Any:
    """`torch.nn.functional.cross_entropy` for class indices, as an fp32 loss and with no fp32 copy of the logits.

    Args:
        logits: [N, V].
        target: [N], int32 or int64. One that is neither a class nor `ignore_index` gives NaN for its row.
    """
    if checks.has_arrays(logits, target):
        return arrays.call_with_tensors(cross_entropy, **locals())
    return _op.call(logits, target, *parse(ignore_index, reduction, label_smoothing))[0]


def _check(logits: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
    checks.tensor("logits", logits, checks.FLOATS)
    checks.rank("logits", logits, ("N", "V"))
    checks.tensor("target", target, checks.INDICES)
    if target.shape != logits.shape[:1]:
        raise ValueError(f"target must have shape [N]={list(logits.shape[:1])}, got {list(target.shape)}")
    if logits.shape[1] == 0 and logits.shape[0] > 0:
        raise ValueError(f"logits must have at least one class, got shape {list(logits.shape)}")
    checks.length("logits' N", logits.shape[0])
    checks.length("logits' V", logits.shape[1])
    checks.same_device(logits=logits, target=target)


def parse(ignore_index: int, reduction: str, smoothing: float) -> tuple[int, str, float]:
    # torch.compile has a symbol here, which passes for an int and cannot be asked for an attribute.
    if not isinstance(ignore_index, int) and not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit int64, got {ignore_index}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return operator.index(ignore_index), reduction, checks.number("label_smoothing", smoothing, 0, 1)


def check_classes(target: torch.Tensor, ignore_index: int, classes: int) -> None:
    checks.values_within("target", target.long().masked_fill(target == ignore_index, 0), 0, classes - 1)


def _labels(target: Any, ignored: int, smoothing: float) -> dict[str, Any]:
    return {"targets": target, "ignored": ignored, "smoothing": smoothing, "confidence": 1 - smoothing}


def forward(plan: Plan, logits: Any, target: Any, ignored: int, reduction: str, smoothing: float) -> tuple[Any, ...]:
    """The loss, the count of the rows in it, and each row's statistics."""
    rows = len(logits)
    losses, counts, statistics = (plan.empty(shape, torch.float32) for shape in ((rows,), (rows,), (rows, 2)))
    if rows:
        others = _labels(target, ignored, smoothing) | {"losses": losses, "counts": counts, "statistics": statistics}
        sweep.launch(plan, "loss", (logits, None, None), 1, others, {"target": target.dtype, "smoothed": smoothing > 0})
    return *reduced(plan, losses, counts, reduction), statistics


def reduced(plan: Plan, losses: Any, counts: Any, reduction: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss and the count, from each row's."""
    stages = [()] if len(losses) <= _ONE_BLOCK_ADDS else [(ceil_div(len(losses), _TERMS_PER_BLOCK),), ()]
    for shape in stages if reduction != "none" else []:
        loss_sums, count_sums = (plan.empty(shape, torch.float32) for _ in range(2))
        plan.launch(
            templates.kernel("softmax/loss_total"), losses=losses, counts=counts, loss_sums=loss_sums,
            count_sums=count_sums, size=len(losses), averages=reduction == "mean" and not shape, grid=shape or 1,
        )  # fmt: skip
        losses, counts = loss_sums, count_sums
    return losses, counts


def _fake(logits: torch.Tensor, target: torch.Tensor, ignore_index: int, reduction: str, smoothing: float) -> Any:
    rows = logits.shape[0]
    of_loss = (rows,) if reduction == "none" else ()
    return tuple(logits.new_empty(shape, dtype=torch.float32) for shape in (of_loss, of_loss, (rows, 2)))


def backward(
    plan: Plan, logits: Any, target: Any, statistics: Any, upstream: Any, count: Any, ignored: int, smoothing: float
) -> torch.Tensor:
    gradient = plan.empty(logits.shape, logits.dtype)
    if gradient.numel():
        others = _labels(target, ignored, smoothing) | {"statistics": statistics}
        others |= {"upstream": upstream.expand(len(logits)), "count": count}
        operands = (logits, None, gradient)
        sweep.launch(plan, "loss_backward", operands, 1, others, {"target": target.dtype}, summarises=False)
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    logits, target, ctx.ignore_index, reduction, ctx.smoothing = inputs
    _, count, statistics = output
    ctx.mark_non_differentiable(count, statistics)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, target, statistics, count if reduction == "mean" else None)


def _differentiate(ctx: Any, upstream: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
    if upstream is None:
        return (None,) * 5
    logits, target, statistics, count = ctx.saved_tensors
    gradient = _backward_op.call(logits, target, statistics, upstream, count, ctx.ignore_index, ctx.smoothing)
    return gradient, None, None, None, None


_op = Op(
    "cross_entropy(Tensor logits, Tensor target, int ignore_index, str reduction, float label_smoothing)"
    " -> (Tensor, Tensor, Tensor)",
    forward,
    _fake,
    check=_check,
    check_values=lambda logits, target, ignore_index, *_: check_classes(target, ignore_index, logits.shape[1]),
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor statistics, Tensor upstream, Tensor? count,"
    " int ignore_index, float label_smoothing) -> Tensor",
    backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)
