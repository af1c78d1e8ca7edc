"""The int8 matrix product, with its scales and bias."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from portakern.ops import checks
from portakern.ops.int8 import product
from portakern.ops.op import Op
from portakern.ops.operands import as_source, contiguous, reshaped
from portakern.ops.plan import Plan
from portakern.runtime import arrays


def int8_matmul(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, bias: Any = None, *, out_dtype: Any = None
) -> Any:
    """(a @ b.T) * scale_a * scale_b + bias, with the product summed exactly.

    Args:
        a: int8 [..., K], with K under 131072.
        b: int8 [N, K].
        scale_a, scale_b: a scalar, or one for each row of that operand. A missing one is 1.
        bias: [N].
        out_dtype: int32 by default, or fp32 if there is a scale or a bias.
    """
    if checks.has_arrays(a, b, scale_a, scale_b, bias):
        return arrays.call_with_tensors(int8_matmul, **locals())
    checks.tensor("a", a, (torch.int8,))
    scale_a, scale_b = _scale_tensor(scale_a, a), _scale_tensor(scale_b, a)
    return _op.call(a, b, scale_a, scale_b, bias, out_dtype)


def _scale_tensor(scale: Any, a: torch.Tensor) -> Any:
    """A number, or as elsewhere in torch a CPU scalar, may go with tensors on any device."""
    if isinstance(scale, torch.Tensor) and scale.dim() == 0 and scale.is_cpu and not a.is_cpu:
        scale = scale.item()
    return a.new_full((), float(scale), dtype=torch.float32) if isinstance(scale, numbers.Real) else scale


def _output_dtype(out_dtype: torch.dtype | None, *extras: torch.Tensor | None) -> torch.dtype:
    return out_dtype or (torch.int32 if all(extra is None for extra in extras) else torch.float32)


def _check(a: torch.Tensor, b: torch.Tensor, scale_a: Any, scale_b: Any, bias: Any, out_dtype: Any) -> None:
    checks.tensor("a", a, (torch.int8,))
    checks.tensor("b", b, (torch.int8,))
    checks.rank("b", b, ("N", "K"))
    if a.dim() == 0 or a.shape[-1] != b.shape[1]:
        raise ValueError(f"a must have shape [..., K] with b's K={b.shape[1]}, got {list(a.shape)}; b is [N, K]")
    if b.shape[1] >= product.OVERFLOWING_DEPTH:
        raise ValueError(
            f"K must be under {product.OVERFLOWING_DEPTH}, or the int32 sum could overflow; got {b.shape[1]}"
        )
    checks.length("a's rows", math.prod(a.shape[:-1]))
    checks.length("b's rows", b.shape[0])

    for name, scale, rows in (("scale_a", scale_a, tuple(a.shape[:-1])), ("scale_b", scale_b, (b.shape[0],))):
        if scale is not None:
            checks.tensor(name, scale, checks.FLOATS)
            shapes = (rows, (*rows, 1), (math.prod(rows),), *([(1, *rows)] if name == "scale_b" else []))
            if scale.numel() != 1 and tuple(scale.shape) not in shapes:
                raise ValueError(f"{name} must be a scalar or have shape {list(rows)}, got {list(scale.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS)
        if tuple(bias.shape) != (b.shape[0],):
            raise ValueError(f"bias must have shape [{b.shape[0]}], got {list(bias.shape)}")
    checks.same_device(a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias)
    is_exact = scale_a is None and scale_b is None and bias is None
    checks.dtype("out_dtype", out_dtype, (torch.int32, *checks.FLOATS) if is_exact else checks.FLOATS)


def multiply(plan: Plan, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out_dtype: Any) -> torch.Tensor:
    matrix = reshaped(plan, a, (math.prod(a.shape[:-1]), a.shape[-1]))
    output = _output_dtype(out_dtype, scale_a, scale_b, bias)
    scale_a, scale_b = (None if x is None else contiguous(plan, x, torch.float32).view(-1) for x in (scale_a, scale_b))
    operands = product.Operands(
        as_source(plan, matrix), as_source(plan, b), scale_a=scale_a, scale_b=scale_b,
        bias=None if bias is None else contiguous(plan, bias),
    )  # fmt: skip
    return product.multiply(plan, operands, product.Form(), (*a.shape[:-1], len(b)), output)


def _fake(a: torch.Tensor, b: torch.Tensor, scale_a: Any, scale_b: Any, bias: Any, out_dtype: Any) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[0]), dtype=_output_dtype(out_dtype, scale_a, scale_b, bias))


_op = Op(
    "int8_matmul(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, ScalarType? out_dtype) -> Tensor",
    multiply,
    _fake,
    check=_check,
)
