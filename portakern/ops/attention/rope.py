"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime import arrays
from portakern.runtime.arguments import VECTOR_BYTES, is_source

_MOST_THREADS = 256


def rope(x: Any, cos: Any, sin: Any, *, positions: Any = None, interleaved: bool = False) -> Any:
    """Rotates the first R features of each head, in fp32.

    Args:
        x: [B, T, H, D].
        cos, sin: [P, R / 2], a row for each position.
        positions: [B, T] or [T], by default 0 to T - 1. One outside the tables gives NaN for that token.
        interleaved: pairs feature 2i with 2i + 1, and not i with i + R / 2.
    """
    if checks.has_arrays(x, cos, sin, positions):
        return arrays.call_with_tensors(rope, **locals())
    checks.constant("cos", cos, "detach it")
    checks.constant("sin", sin, "detach it")
    return _op.call(x, cos, sin, positions, bool(interleaved), False)


def _check(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: Any, *_: bool) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.rank("x", x, ("B", "T", "H", "D"))
    checks.tensor("cos", cos, checks.FLOATS)
    checks.tensor("sin", sin, (cos.dtype,))
    checks.rank("cos", cos, ("P", "R / 2"))
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape {list(cos.shape)}, got {list(sin.shape)}")
    if 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"cos must have at most D / 2 = {x.shape[3] // 2} columns, one for each pair, got {cos.shape[1]}"
        )
    if positions is not None:
        checks.tensor("positions", positions, checks.INDICES)
        checks.broadcasts("positions", positions, x.shape[:2], "[B, T]")
    elif cos.shape[0] < x.shape[1]:
        raise ValueError(f"cos must have a row for each of x's {x.shape[1]} tokens, got {cos.shape[0]}")
    checks.length("x's B x T", x.shape[0] * x.shape[1])
    checks.length("x's H x D", x.shape[2] * x.shape[3])
    checks.same_device(x=x, cos=cos, sin=sin, positions=positions)


def _check_values(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: Any, *_: bool) -> None:
    if positions is not None:
        checks.values_within("positions", positions, 0, len(cos) - 1)


def rotated(plan: Plan, x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool, back: bool) -> torch.Tensor:
    (B, T, H, D), y, width = x.shape, plan.empty(x.shape, x.dtype), VECTOR_BYTES // x.itemsize
    if not all(map(is_source, (x, cos, sin))) or cos.shape[1] % width:
        width = 1
    threads = min(round_up(max(H * ceil_div(D, 2 * width), 1), plan.site.target.wave_size), _MOST_THREADS)
    kernel = templates.kernel(
        "attention/rope", element=x.dtype, angle=cos.dtype, interleaved=interleaved, width=width,
        position=torch.int32 if positions is None else positions.dtype,
    )  # fmt: skip
    plan.launch(
        kernel, x=x, cos=cos, sin=sin, positions=None if positions is None else positions.expand(B, T), y=y,
        direction=-1.0 if back else 1.0, grid=B * T, block=threads,
    )  # fmt: skip
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.interleaved, ctx.back = inputs[4:]


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return _op.call(gradient, *ctx.saved_tensors, ctx.interleaved, not ctx.back), None, None, None, None, None


_op = Op(
    "rope(Tensor x, Tensor cos, Tensor sin, Tensor? positions, bool interleaved, bool back) -> Tensor",
    rotated,
    lambda x, *_: x.new_empty(x.shape),
    check=_check,
    check_values=_check_values,
    save=_save,
    differentiate=_differentiate,
)
