"""The attention function. Transformers calls it in every layer."""

from __future__ import annotations

import functools
from typing import Any

import torch

from portakern.integrations.transformers import packing, paged, spans
from portakern.integrations.transformers.stand_ins import QuantizedStates, plain
from portakern.integrations.transformers.visibility import Visibility
from portakern.ops.attention import attention

# Models pass on every keyword of their forward pass, so an unknown one means nothing. These would change the result.
_UNSUPPORTED = {
    "output_attentions": "the attention weights are never stored",
    "head_mask": "heads cannot be masked",
    "sinks": "sinks are one for each head, as `s_aux`",
    "indices": "sparse attention over chosen keys is not implemented",
    "block_indices": "sparse attention over chosen blocks is not implemented",
    "block_table": "a block table is read only in continuous batching",
}


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Visibility | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From [B, H, T, D] to [B, T, H, D]. A mask, where there is one, overrules `is_causal` and `sliding_window`."""
    for name in others:
        if name in _UNSUPPORTED and others[name] is not None and others[name] is not False:
            if name == "block_table" and "read_index" in others:
                continue
            raise NotImplementedError(
                f"attn_implementation='portakern' cannot take {name}: {_UNSUPPORTED[name]}. Use 'eager'"
            )
    if "read_index" in others:  # continuous batching
        if position_bias is not None:
            raise NotImplementedError(
                "attn_implementation='portakern' cannot take position_bias in continuous batching"
            )
        others.update(cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
        return paged.attend(module, query[0].transpose(0, 1), key, value, others, **options)[None], None
    k, v, k_scale, v_scale = key, value, None, None
    if type(key) is QuantizedStates and type(value) is QuantizedStates:
        k, v, k_scale, v_scale = key.codes, value.codes, key.scales.mT, value.scales.mT
    elif type(key) is QuantizedStates or type(value) is QuantizedStates:
        k, v = plain(key), plain(value)
    q, k, v, (batch, _, queries, _) = query.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), query.shape
    if batch == 1 and k.shape[0] != 1:  # learnt queries
        q = q.expand(k.shape[0], -1, -1, -1)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together: give both or neither")

    offsets, mask, key_counts, blind = (cu_seq_lens_q, cu_seq_lens_k), None, None, None
    causal: bool | str = False
    key_spans = None
    if isinstance(attention_mask, Visibility):
        seen = attention_mask
        if (queries, keys := k.shape[1]) != seen.shape[2:]:
            seen = seen.resized(queries, keys)
        if seen.last_packed is not None and cu_seq_lens_q is None and packing.are_token_positions(position_ids, q):
            seen = seen.packed_by(position_ids)
        if seen.used_keys != keys:
            k, v, k_scale, v_scale = (x if x is None else x[:, : seen.used_keys] for x in (k, v, k_scale, v_scale))
        causal, window, blind = seen.causal, seen.window, seen.blind
        mask, key_counts = _beside(q, seen.mask), _beside(q, seen.key_counts)
        key_spans = _beside(q, seen.key_spans)
        if cu_seq_lens_q is None:
            offsets = (seen.offsets, seen.offsets)
    elif attention_mask is None:
        if is_causal is None:
            # A model's layer that does not say, as Mllama's cross-attention, was written for eager attention.
            is_causal = getattr(module, "is_causal", not hasattr(module, "config"))
        causal = bool(is_causal)
        window = (sliding_window - 1, sliding_window - 1) if isinstance(sliding_window, int) else sliding_window
        if causal and cu_seq_lens_q is None and queries > 1:
            causal = "top_left"  # as in SDPA; more keys than queries are then an empty static cache's free places
    else:
        window, mask = None, _given_mask(attention_mask, k.shape[1])

    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., : k.shape[1]])
    function: Any = attention
    if offsets[0] is not None:
        function = functools.partial(_attend_packed, _beside(q, offsets[0]), _beside(q, offsets[1]))
    out = function(
        q, k, v, mask=mask, kv_lens=key_counts, causal=causal, window=window, scale=scaling, softcap=softcap,
        sinks=s_aux, dropout_p=dropout, deterministic=deterministic, key_spans=key_spans, k_scale=k_scale,
        v_scale=v_scale,
    )  # fmt: skip
    if blind is not None and s_aux is None:  # a sink takes all of a blind query's weight, with eager attention too
        out = _with_mean_values(out, _beside(q, blind), value)
    return out, None


def attend_in_batching(*arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    """For the names that have no mask builder. Anywhere else, a layer would see its padding."""
    if "read_index" not in options:
        raise NotImplementedError(
            "this model is set up for continuous batching: stop that, or call set_attn_implementation('portakern')"
        )
    return attend(*arguments, **options)


def _attend_packed(
    query_offsets: Any, key_offsets: Any, q: Any, k: Any, v: Any, mask: Any, kv_lens: Any, key_spans: Any,
    k_scale: Any, v_scale: Any, **options: Any,
) -> torch.Tensor:  # fmt: skip
    if kv_lens is not None:
        raise NotImplementedError("cu_seq_lens_q cannot go with a static cache that is in use")
    if mask is not None or key_spans is not None or k_scale is not None:  # these are for dense batches
        numbers = packing.sequence_numbers(query_offsets, q), packing.sequence_numbers(key_offsets, k)
        key_spans = spans.overlap(key_spans, spans.of_sequences(*numbers))
        return attention(q, k, v, mask=mask, key_spans=key_spans, k_scale=k_scale, v_scale=v_scale, **options)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return attention(*rows, cu_seqlens_q=query_offsets, cu_seqlens_k=key_offsets, **options).unflatten(0, q.shape[:2])


def _with_mean_values(out: torch.Tensor, blind: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """What eager attention gives a query that sees no key. Convolutions, recurrences and pooling pass it on."""
    mean = value.mean(2).to(out.dtype).repeat_interleave(out.shape[2] // value.shape[1], 1)
    return torch.where(blind[:, :, None, None], mean[:, None], out)


def _beside(q: torch.Tensor, tensor: torch.Tensor | None) -> Any:
    """A model's layers may be spread over devices."""
    return None if tensor is None else tensor.to(q.device)


def _given_mask(mask: Any, keys: int) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
        found = f"shape {list(mask.shape)}" if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise NotImplementedError(
            f"attention_mask must be a tensor that broadcasts to [B, H, Tq, Tk], or come from Transformers' "
            f"mask functions; got {found}"
        )
    return mask[..., :keys] if mask.shape[-1] > keys else mask


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
