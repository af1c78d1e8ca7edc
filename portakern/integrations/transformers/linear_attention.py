"""Gives the linear-attention layers of Qwen3-Next and Qwen3.5 our gated delta rule, where our attention is chosen.

Transformers has no interface for that: the layers bind their functions at import, and its patch mapping misses a model
that is constructed directly or switched later. But a text model's keywords reach those functions. So one of our
models adds a keyword, and each function is wrapped to look for it. Calls without it go on unchanged.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from portakern.integrations.transformers import NAME, packing
from portakern.ops.delta_rule import gated_delta_rule

_TEXT_MODELS = {"qwen3_next": "Qwen3NextModel", "qwen3_5": "Qwen3_5TextModel", "qwen3_5_moe": "Qwen3_5MoeTextModel"}
_KEYWORD = "portakern_batch"


class _Batch(NamedTuple):
    offsets: torch.Tensor | None  # of packed sequences, through the rows laid end to end
    tokens: int  # in a row


@functools.cache
def register() -> None:
    """A model's module is adapted when our attention is first chosen, so that none is imported for nothing."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choosing(*arguments: Any, **options: Any) -> Any:
        chosen = choose(*arguments, **options)
        for family, text_model in _TEXT_MODELS.items() if chosen == NAME else ():
            if module := sys.modules.get(f"transformers.models.{family}.modeling_{family}"):
                _adapt(module, text_model)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choosing


@functools.cache
def _adapt(module: Any, text_model: str) -> None:
    if not hasattr(module, "use_kernel_func_from_hub_with_fallback"):  # older layers pass no keywords on
        return
    model = getattr(module, text_model)
    model.forward = _adding_keyword(model.forward)
    module.causal_conv1d_fn = _convolving_apart(module.causal_conv1d_fn)
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        setattr(module, name, _with_our_rule(getattr(module, name)))


def _adding_keyword(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def adding(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.config._attn_implementation == NAME:
            names = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")
            given = {**dict(zip(names, arguments, strict=False)), **options}
            x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
            if x is not None:
                options[_KEYWORD] = _Batch(_offsets(given, x), x.shape[1])
        return forward(self, *arguments, **options)

    return adding


def _offsets(given: dict[str, Any], x: torch.Tensor) -> torch.Tensor | None:
    """Finds packed sequences as our attention does."""
    if given.get("cu_seq_lens_q") is not None:
        return given["cu_seq_lens_q"]
    positions: Any = given.get("position_ids")
    if positions is None or x.shape[1] == 1 or given.get("attention_mask") is not None:
        return None
    if positions.dim() == 3 and len(positions) == 4:  # the text's, and then three for images
        positions = positions[0]
    numbers = packing.numbers_in(positions, len(x)) if packing.are_token_positions(positions, x) else None
    if numbers is None:
        return None
    if packing.is_captured(x.device):
        raise NotImplementedError(
            "a captured graph cannot count the sequences in position_ids: give cu_seq_lens_q and cu_seq_lens_k, or "
            "leave position_ids out"
        )
    return packing.offsets_of(numbers[:, 1:] == numbers[:, :-1])


def _convolving_apart(convolve: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(convolve)
    def convolving(hidden_states: Any, weight: Any, *arguments: Any, **options: Any) -> Any:
        """For [B, channels, T], which may start with a cache's tokens. Zeros go between a row's sequences."""
        batch = options.pop(_KEYWORD, None)
        if batch is None or batch.offsets is None:
            return convolve(hidden_states, weight, *arguments, **options)
        options.pop("seq_idx", None)
        x, gap = hidden_states.transpose(1, 2), weight.shape[-1] - 1
        numbers = packing.sequence_numbers(batch.offsets.to(x.device), x[:, -batch.tokens :])
        numbers = torch.cat([numbers[:, :1].expand(-1, x.shape[1] - batch.tokens), numbers], 1).flatten()
        places = torch.arange(len(numbers), device=x.device) + gap * numbers
        spread = x.new_zeros(len(places) + gap * batch.offsets.shape[0], x.shape[2])
        convolved = convolve(spread.index_copy(0, places, x.flatten(0, 1)).T[None], weight, *arguments, **options)
        return convolved[0].T.index_select(0, places).view(x.shape).transpose(1, 2)

    return convolving


def _with_our_rule(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def rule(*arguments: Any, **options: Any) -> Any:
        batch = options.pop(_KEYWORD, None)
        return theirs(*arguments, **options) if batch is None else _our_rule(batch.offsets, *arguments, **options)

    return rule


def _our_rule(
    offsets: Any, q: Any, k: Any, v: Any, *, g: Any, beta: Any, initial_state: Any, output_final_state: bool,
    use_qk_l2norm_in_kernel: bool, **_: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:  # fmt: skip
    """A cache has a state for each row. A packed row's first sequence starts from it, and its last one leaves it."""
    inputs, state = (q, k, v, g, beta), None if initial_state is None else initial_state.float()
    if offsets is not None:
        offsets, inputs = offsets.to(v.device), tuple(x.flatten(0, 1)[None] for x in inputs)
        count = offsets.shape[0] - 1
        numbers = (packing.sequence_numbers(offsets, v) - 1).clamp(0, count - 1)
        if state is not None:
            state = state.new_zeros(count, *state.shape[1:]).index_copy(0, numbers[:, 0], state)
    result = gated_delta_rule(
        *inputs, initial_state=state, return_state=output_final_state, normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=offsets,
    )  # fmt: skip
    out, state = result if output_final_state else (result, None)
    if offsets is None:
        return out, state
    return out.view(v.shape), None if state is None else state.index_select(0, numbers[:, -1])
