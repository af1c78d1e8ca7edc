"""Linear cross-entropy as a torch op. Its forward pass makes the gradients, and its backward pass scales them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.softmax import loss
from portakern.ops.softmax.linear import products, scaling, steps
from portakern.runtime import arrays


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    bias: Any = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`cross_entropy` of `x @ weight.T + bias`, with only a chunk of those logits in memory at a time.

    Args:
        x, weight: [N, K] and [V, K], of one dtype.
        target: [N], int32 or int64. One that is neither a class nor `ignore_index` gives NaN for its row.
        bias: [V], of any float dtype.
        softcap: logits become softcap * tanh(logit / softcap), after the bias.
    """
    if checks.has_arrays(x, weight, target, bias):
        return arrays.call_with_tensors(
            linear_cross_entropy, x=x, weight=weight, target=target, bias=bias, softcap=softcap,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
    softcap = 0.0 if softcap is None else checks.number("softcap", softcap, 0, math.inf)
    options = loss.parse(ignore_index, reduction, label_smoothing)
    wanted = [torch.is_grad_enabled() and isinstance(t, torch.Tensor) and t.requires_grad for t in (x, weight, bias)]
    if reduction == "none":  # sums over rows must wait for each row's upstream gradient
        wanted = [wanted[0], False, False]
    return _op.call(x, weight, target, bias, softcap, *options, wanted)[0]


def _check(x: Any, weight: Any, target: Any, bias: Any, *_: Any) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.rank("x", x, ("N", "K"))
    checks.tensor("weight", weight, checks.FLOATS)
    checks.rank("weight", weight, ("V", "K"))
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must have x's dtype {x.dtype}, got {weight.dtype}")
    if weight.shape[1] != x.shape[1]:
        raise ValueError(f"weight must have shape [V, K] with x's K={x.shape[1]}, got {list(weight.shape)}")
    if weight.shape[0] == 0 and x.shape[0] > 0:
        raise ValueError(f"weight must have at least one class, got shape {list(weight.shape)}")
    checks.tensor("target", target, checks.INDICES)
    if target.shape != x.shape[:1]:
        raise ValueError(f"target must have shape [N]={list(x.shape[:1])}, got {list(target.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [V]={list(weight.shape[:1])}, got {list(bias.shape)}")
    for what, size in (("x's N", x.shape[0]), ("x's K", x.shape[1]), ("weight's V", weight.shape[0])):
        checks.length(what, size)
    checks.same_device(x=x, weight=weight, target=target, bias=bias)


def forward(
    plan: Plan, x: Any, weight: Any, target: Any, bias: Any, softcap: float, ignored: int, reduction: str,
    smoothing: float, wanted: Sequence[bool],
) -> tuple[Any, ...]:  # fmt: skip
    """The loss, the count of the rows in it, and the wanted gradients for an upstream gradient of one."""
    options = steps.Options(softcap, ignored, reduction == "mean", smoothing)
    losses, counts, *gradients = steps.run(plan, x, weight, target, bias, None, options, wanted)
    return *loss.reduced(plan, losses, counts, reduction), *gradients


def _backward(
    plan: Plan, x: Any, weight: Any, target: Any, bias: Any, upstream: Any, softcap: float, ignored: int,
    smoothing: float, wanted: Sequence[bool],
) -> tuple[Any, ...]:  # fmt: skip
    """Makes the logits again, for an upstream gradient that differs from row to row."""
    options = steps.Options(softcap, ignored, False, smoothing)
    return steps.run(plan, x, weight, target, bias, upstream.expand(len(x)), options, wanted)[2:]


def _fake_gradients(x: Any, weight: Any, wanted: Sequence[bool]) -> tuple[torch.Tensor, ...]:
    kept = steps.kept_dtype(x.dtype)
    forms = zip(wanted, (x.shape, weight.shape, weight.shape[:1]), (kept, kept, torch.float32), strict=True)
    return tuple(
        x.new_empty(shape, dtype=dtype) if wants else x.new_empty(0, dtype=torch.float32)
        for wants, shape, dtype in forms
    )


def _fake(x: Any, weight: Any, *others: Any) -> tuple[torch.Tensor, ...]:
    *_, reduction, _, wanted = others
    totals = [x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=torch.float32) for _ in range(2)]
    return *totals, *_fake_gradients(x, weight, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *tensors, ctx.softcap, ctx.ignored, ctx.reduction, ctx.smoothing, wanted = inputs
    _, count, *gradients = output
    ctx.mark_non_differentiable(*(x for x in output[1:] if x is not None))
    ctx.set_materialize_grads(False)
    ctx.is_spent = False
    ctx.save_for_backward(*tensors, count, *(x if wants else None for x, wants in zip(gradients, wanted, strict=True)))


def _differentiate(ctx: Any, upstream: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
    if upstream is None:
        return (None,) * 9
    x, weight, target, bias, count, *made = ctx.saved_tensors
    inputs, learnt, needed = (x, weight, target, bias), (x, weight, bias), [ctx.needs_input_grad[n] for n in (0, 1, 3)]
    if torch.is_grad_enabled():  # for a second derivative, which would take what was made for a constant
        made = [None] * 3
    elif ctx.is_spent:  # the graph was retained
        made[1] = _op.call(*inputs, ctx.softcap, ctx.ignored, ctx.reduction, ctx.smoothing, [False, True, False])[3]

    gradients: list[Any] = [None] * 3
    for n in range(3):
        if needed[n] and made[n] is not None and n == 1 and _may_overwrite(made[n], weight):
            gradients[n], ctx.is_spent = made[n].data, True
            scaling.in_place_op.call(gradients[n], upstream)
        elif needed[n] and made[n] is not None:
            gradients[n] = scaling.op.call(made[n], upstream, learnt[n].dtype)
    missing = [needs and gradient is None for needs, gradient in zip(needed, gradients, strict=True)]
    if any(missing):
        upstream = upstream / count if ctx.reduction == "mean" else upstream
        late = _backward_op.call(*inputs, upstream, ctx.softcap, ctx.ignored, ctx.smoothing, missing)
        gradients = [late[n].to(learnt[n].dtype) if missing[n] else gradients[n] for n in range(3)]
    return gradients[0], gradients[1], None, gradients[2], *[None] * 5


def _may_overwrite(gradient: torch.Tensor, weight: torch.Tensor) -> bool:
    """A second tensor of the weight's size could double the peak memory. A graph that is being traced needs one."""
    return type(gradient) is torch.Tensor and gradient.dtype == weight.dtype and not torch.compiler.is_compiling()


_INPUTS = "Tensor x, Tensor weight, Tensor target, Tensor? bias"
_op = Op(
    f"linear_cross_entropy({_INPUTS}, float softcap, int ignore_index, str reduction, float label_smoothing,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    forward,
    _fake,
    check=_check,
    check_values=lambda x, weight, target, bias, cap, ignored, *_: loss.check_classes(target, ignored, len(weight)),
    switches=lambda x: products.is_tf32(x.dtype),
    autocast=lambda x, weight, *others: (*autocast.factors(x, weight), *others),
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    f"linear_cross_entropy_backward({_INPUTS}, Tensor upstream, float softcap, int ignore_index, float label_smoothing,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda x, weight, *others: _fake_gradients(x, weight, others[-1]),
    switches=lambda x: products.is_tf32(x.dtype),
)
