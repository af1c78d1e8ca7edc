"""A linear layer on int8 weights, which quantises its activations as it goes."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.int8 import few_rows, float_product, product, quantizing
from portakern.ops.int8.weight import check_block, check_weight
from portakern.ops.op import Op
from portakern.ops.operands import as_source, contiguous, reshaped
from portakern.ops.plan import Plan
from portakern.runtime import arrays
from portakern.weights import Int8Weight

MODES = ("row", "block", "15bit", "float")


def int8_linear(
    x: Any, weight: Int8Weight, bias: Any = None, *, activations: str | None = None, block: int = 128
) -> Any:
    """x @ weight.T + bias, in x's dtype. Gradients to x and the bias pass straight through the rounding.

    Args:
        x: float [..., K].
        activations: "row" for a scale to each token; "block" for one to each token and `block` elements of K;
            "15bit" for two int8 planes; "float" to leave them as they are.
            By default "row" for a rotated weight, and otherwise "block".
    """
    if checks.has_arrays(x, bias):
        return arrays.call_with_tensors(int8_linear, **locals())
    if not isinstance(weight, Int8Weight):
        raise TypeError(f"weight must be a pk.Int8Weight, as pk.quantize gives, got {type(weight).__name__}")
    mode = mode_for(weight.rotated, activations)
    stored = (weight.values, weight.scales, weight.in_features, weight.block or 0, weight.rotated)
    return op.call(x, bias, *stored, mode, block)


def mode_for(rotated: bool, activations: str | None) -> str:
    if activations is not None and activations not in MODES:
        raise ValueError(f"activations must be 'row', 'block', '15bit', 'float' or None, got {activations!r}")
    return activations or ("row" if rotated else "block")


def _check(
    x: Any, bias: Any, values: Any, scales: Any, depth: int, weight_block: int, rotated: bool, mode: str, block: int
) -> None:
    check_block("block", block)
    mode_for(rotated, mode)
    weight = Int8Weight(values, scales, depth, weight_block or None, rotated)
    check_weight(weight)
    checks.tensor("x", x, checks.FLOATS)
    if x.dim() == 0 or x.shape[-1] != weight.in_features:
        raise ValueError(f"x must have shape [..., K] with the weight's K={weight.in_features}, got {list(x.shape)}")
    checks.length("x's rows", math.prod(x.shape[:-1]))
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS)
        if list(bias.shape) != [weight.shape[0]]:
            raise ValueError(f"bias must have shape [{weight.shape[0]}], got {list(bias.shape)}")
    checks.same_device(x=x, weight=weight.values, bias=bias)


def apply(
    plan: Plan, x: Any, bias: Any, values: Any, scales: Any, depth: int, weight_block: int, rotated: bool, mode: str,
    block: int,
) -> torch.Tensor:  # fmt: skip
    form = product.Form(block if mode == "block" else 0, weight_block, mode == "15bit")
    rows, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], len(values))
    x = reshaped(plan, x, (rows, depth))
    weight = Int8Weight(as_source(plan, values), scales, depth, weight_block or None, rotated)
    if share := few_rows.share(plan.site, rows, values.shape[1], form, quantizes=mode != "float"):
        return few_rows.multiply(plan, share, form, x, weight, bias, shape)
    if mode == "float":
        return float_product.multiply(plan, x, weight, bias, shape)

    low, high, own_scales = quantizing.quantized(plan, x, form.a_block, rotated, bool(form.high_plane))
    operands = product.Operands(
        low, weight.values, high, bias=None if bias is None else contiguous(plan, bias),
        a_block_scales=own_scales if form.a_block else None, scale_a=None if form.a_block else own_scales[0],
        b_block_scales=as_source(plan, scales.T) if weight_block else None,
        scale_b=None if weight_block else contiguous(plan, scales[:, 0]),
    )  # fmt: skip
    return product.multiply(plan, operands, form, shape, x.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.layout, ctx.bias_dtype = inputs[4:7], None if inputs[1] is None else inputs[1].dtype


def _differentiate(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[:2]
    to_x = float_product.gradient.call(upstream, *ctx.saved_tensors, *ctx.layout) if wants_x else None
    to_bias = upstream[None].flatten(0, -2).sum(0, dtype=torch.float32).to(ctx.bias_dtype) if wants_bias else None
    return to_x, to_bias, *(None,) * 7


op = Op(
    "int8_linear(Tensor x, Tensor? bias, Tensor values, Tensor scales, SymInt depth, int weight_block, bool rotated, "
    "str mode, int block) -> Tensor",
    apply,
    lambda x, bias, values, *_: x.new_empty((*x.shape[:-1], values.shape[0])),
    check=_check,
    autocast=lambda x, *rest: (*autocast.factors(x), *rest),
    save=_save,
    differentiate=_differentiate,
)
