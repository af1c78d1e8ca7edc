"""A linear layer on quantised weights, which quantises its activations as it goes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.int8 import dealt_product, few_rows, gradient, product, quantizing, stored
from portakern.ops.int8.weight import check_block, check_weight
from portakern.ops.op import Op
from portakern.ops.operands import as_source, contiguous, reshaped
from portakern.ops.plan import Plan
from portakern.runtime import arrays
from portakern.weights import Int8Weight, PackedWeight, Weight, weight_of

MODES = ("row", "block", "15bit", "float")
BY_ROWS = "auto"  # a packed weight's default


def int8_linear(
    x: Any, weight: Int8Weight | PackedWeight, bias: Any = None, *, activations: str | None = None, block: int = 128
) -> Any:
    """x @ weight.T + bias, in x's dtype. Gradients to x and the bias pass straight through the rounding.

    Args:
        x: float [..., K].
        activations: "row" for a scale to each token; "block" for one to each token and `block` elements of K;
            "15bit" for two int8 planes; "float" to leave them as they are.
            By default "row" for a rotated weight, "block" for other int8, and for a packed one by the number of rows.
    """
    if checks.has_arrays(x, bias):
        return arrays.call_with_tensors(int8_linear, **locals())
    tensors, form = tensors_of(weight), weight.form
    return op.call(x, bias, *tensors, *form[:3], mode_for(weight, activations), block, *form[3:])


def tensors_of(weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(weight, Weight):
        raise TypeError(f"weight must be a pk.Int8Weight or a pk.PackedWeight, got {type(weight).__name__}")
    return weight.values, weight.scales


def check_mode(activations: str | None) -> None:
    if activations is not None and activations not in MODES:
        raise ValueError(f"activations must be 'row', 'block', '15bit', 'float' or None, got {activations!r}")


def mode_for(weight: Int8Weight | PackedWeight, activations: str | None) -> str:
    if isinstance(weight, PackedWeight) and activations in (None, BY_ROWS):
        return BY_ROWS
    check_mode(activations)
    return activations or ("row" if weight.rotated else "block")


def check(x: Any, bias: Any, weight: Int8Weight | PackedWeight, mode: str, dimensions: Sequence[str]) -> None:
    mode_for(weight, mode)
    check_weight(weight, dimensions)
    checks.tensor("x", x, checks.FLOATS)
    if x.dim() == 0 or x.shape[-1] != weight.in_features:
        raise ValueError(f"x must have shape [..., K] with the weight's K={weight.in_features}, got {list(x.shape)}")
    checks.length("x's rows", math.prod(x.shape[:-1]))
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS)
        if tuple(bias.shape) != weight.shape[:-1]:
            raise ValueError(f"bias must have shape {list(weight.shape[:-1])}, got {list(bias.shape)}")
    checks.same_device(x=x, weight=weight.values, bias=bias)


def _check(x: Any, bias: Any, values: Any, scales: Any, *options: Any) -> None:
    mode, block = options[3:5]
    check_block("block", block)
    check(x, bias, weight_of(values, scales, *options[:3], *options[5:]), mode, ("N", "K"))


def _plan(plan: Plan, x: Any, bias: Any, values: Any, scales: Any, *options: Any) -> torch.Tensor:
    return multiply(plan, x, weight_of(values, scales, *options[:3], *options[5:]), bias, *options[3:5])


def multiply(
    plan: Plan, x: Any, weight: Int8Weight | PackedWeight, bias: Any, mode: str, block: int, offsets: Any = None
) -> torch.Tensor:
    """Chooses between the kernels for few rows, for int8 factors and for floats. With offsets, they take groups."""
    rows, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], weight.shape[-2])
    x = reshaped(plan, x, (rows, weight.in_features))
    if isinstance(weight, PackedWeight) and mode == BY_ROWS:
        mode, block = weight.default_mode(rows), 32
        if mode == "row":
            weight = stored.requantized(plan, weight)
    weight_block, is_wide = weight.form[1], bool(weight.form[4])
    if mode == "15bit" and (isinstance(weight, PackedWeight) or offsets is not None):
        mode = "float"  # which is no slower there
    form, source = product.Form(block * (mode == "block"), weight_block, mode == "15bit"), stored.stored(plan, weight)

    share = few_rows.share(plan.site, rows, source, form, quantizes=mode != "float")
    operands = (x, source, bias if bias is None or bias.dim() == 2 else bias[None], offsets)
    if share:
        out = plan.empty(shape, x.dtype)
        few_rows.multiply(plan, out.view(rows, source.lines), *operands, share, form)
        return out
    if mode == "float" or source.is_packed or (offsets is not None and form.block):
        return dealt_product.multiply(plan, shape, *operands, None if mode == "float" else form.a_block, is_wide)

    low, high, own_scales = quantizing.quantized(plan, x, form.a_block, weight.rotated, bool(form.high_plane))
    lines = math.prod(source.values.shape[:2])
    values, scales = (reshaped(plan, part, (lines, part.shape[2])) for part in (source.values, source.scales))
    factors = product.Operands(
        low, values, high, bias=None if bias is None else contiguous(plan, bias).view(lines),
        a_block_scales=own_scales if form.a_block else None, scale_a=None if form.a_block else own_scales[0],
        b_block_scales=as_source(plan, scales.T) if weight_block else None,
        scale_b=None if weight_block else contiguous(plan, scales[:, 0]),
    )  # fmt: skip
    if offsets is not None:
        return product.multiply_groups(plan, factors, offsets, shape, x.dtype)
    return product.multiply(plan, factors, form, shape, x.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.form, ctx.bias_dtype = (*inputs[4:7], *inputs[9:]), None if inputs[1] is None else inputs[1].dtype


def _differentiate(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[:2]
    to_x = gradient.op.call(upstream, *ctx.saved_tensors, *ctx.form, None) if wants_x else None
    to_bias = upstream[None].flatten(0, -2).sum(0, dtype=torch.float32).to(ctx.bias_dtype) if wants_bias else None
    return to_x, to_bias, *(None,) * (len(ctx.needs_input_grad) - 2)


op = Op(
    "int8_linear(Tensor x, Tensor? bias, Tensor values, Tensor scales, SymInt depth, int weight_block, bool rotated, "
    "str mode, int block, str? kind=None, bool? is_wide=None) -> Tensor",
    _plan,
    lambda x, bias, values, *_: x.new_empty((*x.shape[:-1], values.shape[0])),
    check=_check,
    autocast=lambda x, *rest: (*autocast.factors(x), *rest),
    save=_save,
    differentiate=_differentiate,
)
