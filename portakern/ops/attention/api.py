"""`pk.attention`, and the torch ops behind it."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import autocast, checks
from portakern.ops.attention import backward, forward, validation
from portakern.ops.attention import options as parsing
from portakern.ops.attention.options import Scales
from portakern.ops.attention.problem import allows_tf32, keeps_residual
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.runtime import arrays


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: Any = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Any = None,
    block_table: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    key_spans: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """softmax(scale q kᵀ) v, without ever storing the scores. docs/attention.md says more of each option.

    Args:
        q, k, v: [B, Tq, H, D], [B, Tk, Hkv, D] and [B, Tk, Hkv, Dv], where Hkv divides H.
        causal: True or "bottom_right" puts query i at key position i + Tk - Tq; "top_left" puts it at i.
        scale: D ** -0.5 by default.
        window: (left, right) keys visible around that position; None or -1 is no bound.
        mask: broadcasts to [B, H, Tq, Tk]; bool (True attends) or additive.
        softcap: scores become softcap * tanh(score / softcap), before mask and bias.
        sinks: [H] logits that join the denominator only.
        alibi_slopes: [H] or [B, H]; adds -slope * abs(position - key).
        dropout_p: the chance that a weight is dropped; it follows torch's generator.
        cu_seqlens_q, cu_seqlens_k: [n + 1] offsets of a packed batch, whose tensors have no B dimension.
        max_seqlen_q, max_seqlen_k: hints that are never needed.
        kv_lens: [B]; only that many keys exist.
        block_table: [B, max_pages]; k and v are then [pages, page_size, Hkv, D].
        return_lse: also return each query's log-sum-exp, fp32 [B, H, Tq].
        deterministic: the backward pass repeats its bits, as under `torch.use_deterministic_algorithms(True)`.
        key_spans: [B, Tq, 2]; a query sees only keys from its first number up to, and not with, its second.
        k_scale, v_scale: for k and v in int8 or float8_e4m3fn; fp32, and broadcast to k.shape[:-1]. The true key is
            k * k_scale.

    Returns:
        [B, Tq, H, Dv]. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    if checks.has_arrays(
        q, k, v, mask, sinks, alibi_slopes, cu_seqlens_q, cu_seqlens_k, kv_lens, block_table, key_spans, k_scale,
        v_scale,
    ):  # fmt: skip
        return arrays.call_with_tensors(
            attention, q=q, k=k, v=v, causal=causal, scale=scale, window=window, mask=mask, softcap=softcap,
            sinks=sinks, alibi_slopes=alibi_slopes, dropout_p=dropout_p, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k, kv_lens=kv_lens, block_table=block_table, return_lse=return_lse,
            deterministic=deterministic, key_spans=key_spans, k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip

    options = parsing.parse(causal, scale, window, softcap, dropout_p, deterministic)
    if sinks is not None or alibi_slopes is not None:
        sinks, alibi_slopes = _as_float("sinks", sinks), _as_float("alibi_slopes", alibi_slopes)
        checks.constant("alibi_slopes", alibi_slopes, "pass the bias as an additive mask to learn it")
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = parsing.as_scale("k_scale", k_scale, k), parsing.as_scale("v_scale", v_scale, v)
    seed = None
    if dropout_p:
        checks.dense("q", q)
        seed = draw_seed(q.device)

    out, lse, _ = _op.call(
        q, k, v, mask, sinks, alibi_slopes, seed, cu_seqlens_q, cu_seqlens_k, kv_lens, block_table, *options, key_spans,
        k_scale, v_scale,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def draw_seed(device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that each replay of a graph gets a new one."""
    return torch.randint(2**32, (2,), device=device)


def _as_float(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    checks.tensor(name, tensor, checks.FLOATS)
    return tensor.float()


def _check(q: Any, k: Any, v: Any, *rest: Any) -> None:
    validation.check(q, k, v, parsing.split(rest)[0], Scales(*rest[-2:]))


def _check_values(q: Any, k: Any, v: Any, *rest: Any) -> None:
    extras, options = parsing.split(rest)
    validation.check_values(q, k, extras, options.left, options.top_left)


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, *rest: Any) -> Any:
    out_shape, lse_shape = forward.result_shapes(q, v)
    lse = q.new_empty(lse_shape, dtype=torch.float32)
    return q.new_empty(out_shape), lse, torch.empty_like(lse) if keeps_residual(q, mask) else None


def _plan_backward(plan: Plan, *arguments: Any) -> Any:
    count = len(backward.Saved._fields)
    saved, wants_mask = backward.Saved(*arguments[:count]), arguments[count]
    return backward.gradients(plan, saved, *parsing.split(arguments[count + 1 :]), wants_mask)


def _check_backward(q: Any, k: Any, v: Any, *rest: Any) -> None:
    extras, _ = parsing.split(rest[len(backward.Saved._fields) - 2 :])
    validation.check(q, k, v, extras)
    backward.check(q, v, extras)


def _fake_backward(*arguments: Any) -> Any:
    wants_mask, mask, sinks = arguments[len(backward.Saved._fields) :][:3]
    return [None if x is None else x.new_empty(x.shape) for x in (*arguments[:3], mask if wants_mask else None, sinks)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    out, lse, residual = output
    if residual is not None:
        ctx.mark_non_differentiable(residual)
        residual = residual if keeps_residual(inputs[0], inputs[3]) else None
    extras, ctx.options = parsing.split(inputs[3:])
    ctx.save_for_backward(out, lse, residual, *inputs[:3], *extras)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_gradient: Any, lse_gradient: Any, _: Any) -> tuple[Any, ...]:
    (out, lse, residual, q, k, v, *extras), wanted = ctx.saved_tensors, ctx.needs_input_grad
    out_gradient = torch.zeros_like(out) if out_gradient is None else out_gradient
    dq, dk, dv, mask, sinks = _backward_op.call(
        q, k, v, out, lse, residual, out_gradient, lse_gradient, wanted[3], *parsing.joined(extras, ctx.options)
    )
    return dq, dk, dv, mask if wanted[3] else None, sinks if wanted[4] else None, *(None,) * (len(wanted) - 5)


_op = Op(
    f"attention(Tensor q, Tensor k, Tensor v, {parsing.SCHEMA}, Tensor? k_scale=None, Tensor? v_scale=None)"
    " -> (Tensor, Tensor, Tensor)",
    lambda plan, q, k, v, *rest: forward.attend(plan, q, k, v, *parsing.split(rest), Scales(*rest[-2:])),
    _fake,
    check=_check,
    check_values=_check_values,
    switches=lambda q: allows_tf32(q.dtype),
    ranged=(("k", "v", "mask"), forward.key_range),
    aliases=(("k", "v"), ("k_scale", "v_scale")),
    autocast=lambda q, k, v, *rest: (*autocast.factors(q, k, v), *rest),
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? residual, Tensor out_gradient, "
    f"Tensor? lse_gradient, bool wants_mask, {parsing.SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    _fake_backward,
    check=_check_backward,
    switches=lambda q: (allows_tf32(q.dtype), torch.are_deterministic_algorithms_enabled()),
)
