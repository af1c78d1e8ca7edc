"""Experts' linear layers: each group of rows has a weight of its own."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.int8 import gradient, linear
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.runtime import arrays
from portakern.weights import Int8Weight, PackedWeight, weight_of

_BLOCK = 128


def grouped_linear(
    x: Any, weight: Int8Weight | PackedWeight, offsets: Any, bias: Any = None, *, activations: str | None = None
) -> Any:
    """Rows offsets[e] to offsets[e + 1] of x go through expert e. Other rows give zeros.

    Args:
        x: float [total, K].
        weight: [E, N, K].
        offsets: [E + 1], on the device. One that is below an earlier one counts as that.
        bias: [E, N].
        activations: as for `int8_linear`, with blocks of 128.
    """
    if checks.has_arrays(x, offsets, bias):
        return arrays.call_with_tensors(grouped_linear, **locals())
    return op.call(x, bias, offsets, *linear.tensors_of(weight), linear.mode_for(weight, activations), *weight.form)


def _check(x: Any, bias: Any, offsets: Any, values: Any, scales: Any, mode: str, *form: Any) -> None:
    weight = weight_of(values, scales, *form)
    linear.check(x, bias, weight, mode, ("E", "N", "K"))
    checks.rank("x", x, ("total", "K"))
    checks.tensor("offsets", offsets, checks.INDICES)
    if list(offsets.shape) != [weight.shape[0] + 1]:
        raise ValueError(f"offsets must have shape [E + 1]=[{weight.shape[0] + 1}], got {list(offsets.shape)}")
    checks.same_device(x=x, offsets=offsets)


def apply(plan: Plan, x: Any, bias: Any, offsets: Any, values: Any, scales: Any, mode: str, *form: Any) -> Any:
    return linear.multiply(plan, x, weight_of(values, scales, *form), bias, mode, _BLOCK, offsets)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[2:5])
    ctx.form, ctx.bias_dtype = inputs[6:], None if inputs[1] is None else inputs[1].dtype


def _differentiate(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    (wants_x, wants_bias), (offsets, values, scales) = ctx.needs_input_grad[:2], ctx.saved_tensors
    to_x = gradient.op.call(upstream, values, scales, *ctx.form, offsets) if wants_x else None
    to_bias = None
    if wants_bias:  # with a spare sum at each end, for rows that are in no group
        rows = torch.arange(upstream.shape[0], device=offsets.device)
        parts = torch.searchsorted(offsets.cummax(0).values, rows, right=True)
        sums = upstream.new_zeros((offsets.shape[0] + 1, upstream.shape[1]), dtype=torch.float32)
        to_bias = sums.index_put((parts,), upstream.float(), accumulate=True)[1:-1].to(ctx.bias_dtype)
    return to_x, to_bias, *(None,) * 9


op = Op(
    "grouped_linear(Tensor x, Tensor? bias, Tensor offsets, Tensor values, Tensor scales, str mode, SymInt depth, "
    "int weight_block, bool rotated, str? kind, bool? is_wide) -> Tensor",
    apply,
    lambda x, bias, offsets, values, *_: x.new_empty((x.shape[0], values.shape[1])),
    check=_check,
    check_values=lambda x, bias, offsets, *_: checks.offsets("offsets", offsets, len(x)),
    autocast=lambda x, *rest: (*autocast.factors(x), *rest),
    save=_save,
    differentiate=_differentiate,
)
