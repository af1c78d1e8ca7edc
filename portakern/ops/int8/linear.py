"""A linear layer on int8 weights, which quantises its activations as it goes."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern import arrays, dispatch, settings
from portakern.ops import checks, plans, registry
from portakern.ops.int8 import gradient, product
from portakern.ops.int8.quantizing import Quantizer
from portakern.ops.int8.weight import Int8Weight, check_block

MODES = ("row", "block", "15bit")

_plans = plans.Plans()


def int8_linear(
    x: Any, weight: Int8Weight, bias: Any = None, *, activations: str | None = None, block: int = 128
) -> Any:
    """x @ weight.T + bias, in x's dtype. Gradients to x and the bias pass straight through the rounding.

    Args:
        x: float [..., K].
        activations: "row" for a scale to each token; "block" for one to each token and `block` elements of K;
            "15bit" for two int8 planes. By default "row" for a rotated weight, and otherwise "block".
    """
    if checks.has_arrays(x, bias):
        return arrays.call_with_tensors(int8_linear, **locals())
    if not isinstance(weight, Int8Weight):
        raise TypeError(f"weight must be a pk.Int8Weight, as pk.quantize gives, got {type(weight).__name__}")
    check_block("block", block)
    mode = mode_for(weight.rotated, activations)
    stored = (weight.values, weight.scales, weight.in_features, weight.block or 0, weight.rotated)
    if registry.is_direct(*plans.present(bias), x, weight.values):
        return _run(x, bias, *stored, mode, block)
    _check(x, weight, bias)
    (x,) = registry.autocast(x)
    return _op(x, bias, *stored, mode, block)


def mode_for(rotated: bool, activations: str | None) -> str:
    if activations is not None and activations not in MODES:
        raise ValueError(f"activations must be 'row', 'block', '15bit' or None, got {activations!r}")
    return activations or ("row" if rotated else "block")


def _check(x: torch.Tensor, weight: Int8Weight, bias: torch.Tensor | None) -> None:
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


def _run(x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, *how: Any) -> Any:
    tensors = (x, bias, values, scales)
    key = (settings.current(), how, *map(plans.layout_of, tensors))
    return (_plans.get(key) or _plans.add(key, _plan(*tensors, *how)))(*tensors)


def _plan(
    x: torch.Tensor, bias: Any, values: torch.Tensor, scales: torch.Tensor, depth: int, weight_block: int,
    rotated: bool, mode: str, block: int,
) -> plans.Plan:  # fmt: skip
    _check(x, Int8Weight(values, scales, depth, weight_block or None, rotated), bias)
    form = product.Form(block if mode == "block" else 0, weight_block, mode == "15bit")
    rows = math.prod(x.shape[:-1])
    quantizer = Quantizer(x.reshape(rows, depth), form.a_block, rotated, mode == "15bit")

    def operands(quantized: Any, bias: Any, values: torch.Tensor, scales: torch.Tensor) -> product.Operands:
        low, high, own_scales = quantized
        return product.Operands(
            low, plans.as_source(values), high,
            own_scales if form.a_block else None, plans.as_source(scales.T) if weight_block else None,
            None if form.a_block else own_scales[0], None if weight_block else scales[:, 0].contiguous(),
            None if bias is None else bias.contiguous(),
        )  # fmt: skip

    example = operands(quantizer.allocate(), bias, values, scales)
    multiply = product.prepare(dispatch.site_of(x.device), example, form, (*x.shape[:-1], len(values)), x.dtype)

    def plan(x: torch.Tensor, *rest: Any) -> torch.Tensor:
        return multiply(operands(quantizer(x.reshape(rows, depth)), *rest))

    return plan


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.layout, ctx.bias_dtype = inputs[4:7], None if inputs[1] is None else inputs[1].dtype


def _differentiate(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[:2]
    to_x = gradient.op(upstream, *ctx.saved_tensors, *ctx.layout) if wants_x else None
    to_bias = upstream[None].flatten(0, -2).sum(0, dtype=torch.float32).to(ctx.bias_dtype) if wants_bias else None
    return to_x, to_bias, *(None,) * 7


_op = registry.register(
    "int8_linear(Tensor x, Tensor? bias, Tensor values, Tensor scales, SymInt depth, int weight_block, bool rotated, "
    "str mode, int block) -> Tensor",
    _run,
    lambda x, bias, values, *_: x.new_empty((*x.shape[:-1], values.shape[0])),
    _save,
    _differentiate,
)
