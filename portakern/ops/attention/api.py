"""`pk.attention`, and the torch ops behind it."""

from __future__ import annotations

from typing import Any

import torch

from portakern import arrays
from portakern.ops import checks, plans, registry
from portakern.ops.attention import backward, forward, validation
from portakern.ops.attention import options as parsing
from portakern.ops.attention.options import Extras
from portakern.ops.attention.problem import keeps_residual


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

    Returns:
        [B, Tq, H, Dv]. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    extras = Extras(mask, sinks, alibi_slopes, None, cu_seqlens_q, cu_seqlens_k, kv_lens, block_table)
    given = [q, k, v, *plans.present(*extras)]
    is_direct = registry.is_direct(*given)
    if not is_direct and checks.has_arrays(*given):
        return arrays.call_with_tensors(
            attention, q=q, k=k, v=v, causal=causal, scale=scale, window=window, mask=mask, softcap=softcap,
            sinks=sinks, alibi_slopes=alibi_slopes, dropout_p=dropout_p, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k, kv_lens=kv_lens, block_table=block_table, return_lse=return_lse,
            deterministic=deterministic,
        )  # fmt: skip

    options = parsing.parse(causal, scale, window, softcap, dropout_p, deterministic)
    if sinks is not None or alibi_slopes is not None:
        extras = parsing.replaced(
            extras, sinks=_as_float("sinks", sinks), alibi_slopes=_as_float("alibi_slopes", alibi_slopes)
        )
        checks.constant("alibi_slopes", alibi_slopes, "pass the bias as an additive mask to learn it")
    if not is_direct:
        q, k, v = registry.autocast(q, k, v)
        validation.check(q, k, v, extras)
    if options.dropout_p > 0:
        extras = parsing.replaced(extras, seed=draw_seed(q.device))

    has_no_values = not v.is_nested and v.shape[-1:] == (0,)  # the lse is still defined
    if has_no_values:
        v = torch.nn.functional.pad(v, (0, 1))
    out, lse, _ = forward.run(q, k, v, extras, options) if is_direct else _op(q, k, v, *extras, *options)
    if has_no_values:
        out = out[..., :0]
    return (out, lse) if return_lse else out


def draw_seed(device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that each replay of a graph gets a new one."""
    return torch.randint(2**32, (2,), device=device)


def _as_float(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    checks.tensor(name, tensor, checks.FLOATS)
    return tensor.float()


def _or_empty(like: torch.Tensor, tensors: Any) -> tuple[torch.Tensor, ...]:
    """A torch op cannot return None."""
    return tuple(like.new_empty(0, dtype=torch.float32) if tensor is None else tensor for tensor in tensors)


def _run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Any:
    return _or_empty(q, forward.run(q, k, v, *parsing.split(rest)))


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, *rest: Any) -> Any:
    out_shape, lse_shape = forward.result_shapes(q, v)
    lse = q.new_empty(lse_shape, dtype=torch.float32)
    return _or_empty(q, (q.new_empty(out_shape), lse, torch.empty_like(lse) if keeps_residual(q, mask) else None))


def _run_backward(*arguments: Any) -> Any:
    count = len(backward.Saved._fields)
    saved, wants_mask = backward.Saved(*arguments[:count]), arguments[count]
    return _or_empty(saved.q, backward.run(saved, *parsing.split(arguments[count + 1 :]), wants_mask))


def _fake_backward(*arguments: Any) -> Any:
    wants_mask, mask, sinks = arguments[len(backward.Saved._fields) :][:3]
    inputs = (*arguments[:3], mask if wants_mask else None, sinks)
    return _or_empty(arguments[0], [None if x is None else x.new_empty(x.shape) for x in inputs])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    extras, ctx.options = parsing.split(inputs[3:])
    ctx.save_for_backward(*inputs[:3], *output, *extras)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_gradient: Any, lse_gradient: Any, _: Any) -> tuple[Any, ...]:
    q, k, v, out, lse, residual, *rest = ctx.saved_tensors
    extras, wants_mask = Extras(*rest), ctx.needs_input_grad[3]
    backward.check(q, v, extras)
    out_gradient = torch.zeros_like(out) if out_gradient is None else out_gradient
    saved = (q, k, v, out, lse, residual if keeps_residual(q, extras.mask) else None, out_gradient, lse_gradient)
    gradients = _backward_op(*saved, wants_mask, *extras, *ctx.options)
    return tuple(gradients[n] if wanted else None for n, wanted in enumerate(ctx.needs_input_grad))


_op = registry.register(
    f"attention(Tensor q, Tensor k, Tensor v, {parsing.SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run,
    _fake,
    _save,
    _differentiate,
)
_backward_op = registry.register(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? residual, Tensor out_gradient, "
    f"Tensor? lse_gradient, bool wants_mask, {parsing.SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
