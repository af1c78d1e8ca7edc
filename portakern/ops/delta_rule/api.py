"""`pk.gated_delta_rule`, and the torch ops behind it."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.delta_rule import passes, tiles
from portakern.ops.delta_rule.passes import Inputs
from portakern.ops.op import Op
from portakern.runtime import arrays

_COUNT = len(Inputs._fields)


def gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, *, scale: float | None = None, initial_state: Any = None,
    return_state: bool = False, normalize_qk: bool = False, cu_seqlens: Any = None,
) -> Any:  # fmt: skip
    """Linear attention with a state S for each head. At each token:

        S = exp(g) S;   S = S + k ⊗ beta (v - Sᵀk);   out = scale Sᵀq

    Args:
        q, k: [B, T, Hk, D]. Head h uses key head h // (H / Hk). D is at most 256.
        v: [B, T, H, Dv], as the result is. Dv is at most 256.
        g: [B, T, H], the log of the decay, so at most 0. None for no decay.
        beta: [B, T, H].
        scale: D ** -0.5 by default.
        initial_state: fp32 [B, H, D, Dv], or [n, H, D, Dv] with `cu_seqlens`. None for zeros.
        return_state: give (out, the last state).
        normalize_qk: first multiply q and k by rsqrt(sum of their squares + 1e-6).
        cu_seqlens: [n + 1] offsets of the sequences in a batch of one. Rows outside them are zero.
    """
    if checks.has_arrays(q, k, v, g, beta, initial_state, cu_seqlens):
        return arrays.call_with_tensors(gated_delta_rule, **locals())
    if not (isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
        checks.tensors_or_arrays({"q": q, "k": k, "v": v})
    checks.dense("beta", beta)
    if scale is not None:
        scale = checks.number("scale", scale, -math.inf, math.inf)
    for name, flag in (("return_state", return_state), ("normalize_qk", normalize_qk)):
        if isinstance(flag, torch.Tensor) or flag not in (False, True):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    out, state = _op.call(q, k, v, g, beta, initial_state, cu_seqlens, scale, bool(normalize_qk), bool(return_state))
    return (out, state) if return_state else out


def _check(*arguments: Any) -> None:
    q, k, v, g, beta, state, offsets, _, _ = given = Inputs(*arguments[:_COUNT])
    checks.tensor("q", q, checks.FLOATS)
    checks.tensor("k", k, [q.dtype])
    checks.tensor("v", v, [q.dtype])
    checks.rank("q", q, ("B", "T", "Hk", "D"))
    checks.rank("v", v, ("B", "T", "H", "Dv"))
    _check_shape("k", k, "[B, T, Hk, D]", q.shape)
    _check_shape("v", v, "[B, T, H, Dv]", (*q.shape[:2], *v.shape[2:]))
    if v.shape[2] % q.shape[2] if q.shape[2] else v.shape[2]:
        raise ValueError(f"v's {v.shape[2]} heads must be a multiple of the {q.shape[2]} that q and k have")
    for name, size in (("q and k", q.shape[3]), ("v", v.shape[3])):
        if size > tiles.LARGEST_HEAD:
            raise ValueError(f"the head size of {name} must be at most {tiles.LARGEST_HEAD}, got {size}")
    checks.length("q's T", q.shape[1])
    for name, gate in (("beta", beta),) if g is None else (("g", g), ("beta", beta)):
        checks.tensor(name, gate, checks.FLOATS)
        _check_shape(name, gate, "[B, T, H]", v.shape[:3])
    if offsets is not None:
        checks.tensor("cu_seqlens", offsets, checks.INDICES)
        if offsets.dim() != 1 or offsets.shape[0] == 0:
            raise ValueError(f"cu_seqlens must have shape [n + 1], got {list(offsets.shape)}")
        if q.shape[0] != 1:
            raise ValueError(f"q must have B=1 with cu_seqlens, got shape {list(q.shape)}")
    if state is not None:
        checks.tensor("initial_state", state, [torch.float32])
        _check_shape("initial_state", state, f"[{'B' if offsets is None else 'n'}, H, D, Dv]", given.state_shape)
    checks.same_device(q=q, k=k, v=v, g=g, beta=beta, initial_state=state, cu_seqlens=offsets)


def _check_shape(name: str, tensor: torch.Tensor, meaning: str, shape: Any) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {meaning}={list(shape)}, got {list(tensor.shape)}")


def _check_values(*arguments: Any) -> None:
    given = Inputs(*arguments[:_COUNT])
    if given.cu_seqlens is not None:
        checks.offsets("cu_seqlens", given.cu_seqlens, given.q.shape[1])


def _check_backward(*arguments: Any) -> None:
    _check(*arguments)
    given, (out_gradient, state_gradient) = Inputs(*arguments[:_COUNT]), arguments[_COUNT:]
    _check_shape("out_gradient", out_gradient, "[B, T, H, Dv]", given.v.shape)
    if state_gradient is not None:
        _check_shape("state_gradient", state_gradient, "[n, H, D, Dv]", given.state_shape)


def _fake(*arguments: Any) -> Any:
    given, returns_state = Inputs(*arguments[:_COUNT]), arguments[_COUNT]
    state = given.v.new_empty(given.state_shape, dtype=torch.float32) if returns_state else None
    return given.v.new_empty(given.v.shape), state


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:7])
    *ctx.options, ctx.returns_state = inputs[7:]
    if not ctx.returns_state and output[1] is not None:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_gradient: Any, state_gradient: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    out_gradient = torch.zeros_like(saved[2]) if out_gradient is None else out_gradient
    gradients = _backward_op.call(*saved, *ctx.options, out_gradient, state_gradient if ctx.returns_state else None)
    return *(x if wanted else None for x, wanted in zip(gradients, ctx.needs_input_grad, strict=False)), *(None,) * 4


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, float? scale, "
    "bool normalize_qk"
)
_op = Op(
    f"gated_delta_rule({_INPUTS}, bool return_state) -> (Tensor, Tensor)",
    lambda plan, *arguments: passes.forward(plan, Inputs(*arguments[:_COUNT]), *arguments[_COUNT:]),
    _fake,
    check=_check,
    check_values=_check_values,
    switches=lambda q: tiles.allows_tf32(q.dtype),
    autocast=lambda q, k, v, *rest: (*autocast.factors(q, k, v), *rest),
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    f"gated_delta_rule_backward({_INPUTS}, Tensor out_gradient, Tensor? state_gradient) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda plan, *arguments: passes.backward(plan, Inputs(*arguments[:_COUNT]), *arguments[_COUNT:]),
    lambda *arguments: [None if x is None else x.new_empty(x.shape) for x in arguments[:6]],
    check=_check_backward,
    switches=lambda q: tiles.allows_tf32(q.dtype),
)
