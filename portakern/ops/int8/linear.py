"""A linear layer on int8 weights, which quantises its activations as it goes."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern import arrays, dispatch
from portakern.ops import autocast, checks
from portakern.ops.int8 import few_rows, float_product, product
from portakern.ops.int8.quantizing import Quantizer
from portakern.ops.int8.weight import Int8Weight, check_block
from portakern.ops.op import Op, Plan
from portakern.ops.operands import as_source
from portakern.ops.sizes import power_of_two_from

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
    weight.check()
    checks.tensor("x", x, checks.FLOATS)
    if x.dim() == 0 or x.shape[-1] != weight.in_features:
        raise ValueError(f"x must have shape [..., K] with the weight's K={weight.in_features}, got {list(x.shape)}")
    checks.length("x's rows", math.prod(x.shape[:-1]))
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS)
        if list(bias.shape) != [weight.shape[0]]:
            raise ValueError(f"bias must have shape [{weight.shape[0]}], got {list(bias.shape)}")
    checks.same_device(x=x, weight=weight.values, bias=bias)


def _plan(
    x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, depth: int, weight_block: int,
    rotated: bool, mode: str, block: int,
) -> Plan:  # fmt: skip
    form = product.Form(block if mode == "block" else 0, weight_block, mode == "15bit")
    site, rows, shape = dispatch.site_of(x.device), math.prod(x.shape[:-1]), (*x.shape[:-1], len(values))
    matrix, weights = x.reshape(rows, depth), as_source(values)
    layer = few_rows.Layer(power_of_two_from(rows), values.shape[1], form, mode != "float")
    if rows and few_rows.suits(layer, site):
        plan = few_rows.plan(layer, matrix, bias, weights, scales, rotated, shape)
        if matrix.data_ptr() == x.data_ptr() and weights is values:  # a launch needs only the addresses
            return plan
    elif mode == "float":
        plan = float_product.plan_layer(matrix, bias, weights, scales, weight_block, rotated, shape)
    else:
        plan = _plan_quantized(matrix, bias, weights, scales, form, rotated, shape)
    copies = weights is not values
    return lambda x, bias, values, scales: plan(
        x.reshape(rows, depth), bias, as_source(values) if copies else values, scales
    )


def _plan_quantized(
    x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, form: product.Form, rotated: bool,
    shape: tuple[int, ...],
) -> Plan:  # fmt: skip
    quantizer = Quantizer(x, form.a_block, rotated, bool(form.high_plane))
    copies_scales = not form.b_block and not scales[:, 0].is_contiguous()

    def operands(quantized: Any, bias: Any, values: torch.Tensor, scales: torch.Tensor) -> product.Operands:
        """A launch needs only the addresses, so the vectors of scales are not viewed as such."""
        low, high, own_scales = quantized
        return product.Operands(
            low, values, high, own_scales if form.a_block else None, as_source(scales.T) if form.b_block else None,
            None if form.a_block else own_scales,
            None if form.b_block else scales.contiguous() if copies_scales else scales,
            None if bias is None else bias.contiguous(),
        )  # fmt: skip

    example = operands(quantizer.allocate(), bias, values, scales)
    scale_a, scale_b = (None if given is None else given.reshape(-1) for given in (example.scale_a, example.scale_b))
    example = example._replace(scale_a=scale_a, scale_b=scale_b)
    multiply = product.prepare(dispatch.site_of(x.device), example, form, shape, x.dtype)
    return lambda x, *rest: multiply(operands(quantizer(x), *rest))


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
    _plan,
    lambda x, bias, values, *_: x.new_empty((*x.shape[:-1], values.shape[0])),
    check=_check,
    autocast=lambda x, *rest: (*autocast.factors(x), *rest),
    save=_save,
    differentiate=_differentiate,
)
