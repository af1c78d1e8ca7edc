"""The mask builder. Transformers calls it once for each kind of layer in a forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from portakern.integrations.transformers import NAME, packing, patterns, spans
from portakern.integrations.transformers.visibility import Everything, Visibility

packing.look_despite_caches(NAME)  # only `register` imports this module


def build(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    device: Any = "cpu",
    **hints: Any,
) -> Visibility | torch.Tensor | None:
    """Query i has position q_offset + i, and key j has kv_offset + j. A static cache's q_offset is a tensor."""
    if isinstance(attention_mask, Visibility):  # `generate` or an outer model built it
        if not isinstance(attention_mask, Everything):
            return attention_mask
        attention_mask = None

    shape, is_static = (batch_size, 1, q_length, kv_length), isinstance(q_offset, torch.Tensor)
    # A packed batch has no padding mask, and no earlier tokens.
    last_packed: list[Any] | None = [] if q_length > 1 and q_length == kv_length and attention_mask is None else None

    def built_by(builder: Callable[..., Any]) -> Any:
        return builder(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, device=device,
            **{**hints, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )  # fmt: skip

    def in_full() -> Visibility:
        """Wrapped, because a model with attention of its own would add a bool mask to its scores."""
        mask = built_by(masking_utils.sdpa_mask)
        blind = ~mask[:, 0].any(-1) if q_length > 1 and attention_mask is not None else None
        return Visibility(shape, False, None, kv_length, mask=mask, blind=blind, last_packed=last_packed)

    is_own = hints.get("use_vmap")  # a pattern of the model's own, which it may go on to compute with
    pattern = (
        None if is_own else patterns.recognise(mask_function, hints.get("local_size"), kv_offset + kv_length, device)
    )
    if pattern is None and q_length > 1 and not torch.compiler.is_compiling():
        window = hints.get("local_size") or getattr(hints.get("config"), "sliding_window", None)
        pattern = patterns.recognise_blocks(mask_function, window, device)
    if pattern is not None and pattern.table is not None:
        positions = torch.arange(q_length, device=device) + q_offset
        key_spans = _spans(pattern, pattern.table, positions, attention_mask) if q_length > 1 else None
        if key_spans is not None:
            return _within(shape, key_spans - kv_offset, _padding(attention_mask, kv_offset, kv_length), last_packed)
        pattern = None
    if pattern is None:
        return built_by(masking_utils.eager_mask) if is_own else in_full()
    if pattern.packed:
        if q_length != kv_length or attention_mask is not None or packing.is_captured(device):
            return in_full()
        offsets = packing.offsets_in(mask_function, batch_size, q_length, device)
        return Visibility(shape, pattern.causal, pattern.window, kv_length, offsets=offsets)
    # This is how a model asks for a tensor. Transformers also says it of every step with a static cache.
    may_skip = hints.get("allow_is_causal_skip" if pattern.causal else "allow_is_bidirectional_skip", True)
    if not may_skip and not (is_static and q_length == 1):
        return built_by(masking_utils.eager_mask)

    # pk.attention puts the last query at the last key.
    used_keys, key_counts, through_last_query = kv_length, None, q_offset + q_length - kv_offset
    if pattern.causal and is_static:
        key_counts = through_last_query.repeat(batch_size)
    elif pattern.causal and 0 <= through_last_query <= kv_length:
        used_keys = through_last_query
    elif pattern.causal or (pattern.window is not None and (is_static or through_last_query != kv_length)):
        return in_full()
    padding = _padding(attention_mask, kv_offset, used_keys)
    # Tokenizers give a mask even where nothing is padded. One look at it spares every layer the masked kernel.
    # A static cache's steps run ahead of the device, and would be compiled again if the answer changed.
    if padding is not None and not (is_static and q_length == 1) and _can_read(padding) and padding.all():
        padding = None
    if padding is None and not pattern.causal and pattern.window is None:
        if q_length == 1:
            return None  # a lone query with no mask sees every key
        like = {"dtype": hints.get("dtype", torch.float32), "device": torch.device(device)}
        return Everything(shape, False, None, kv_length, last_packed=last_packed, **like)
    if q_length == 1:
        return Visibility(shape, pattern.causal, pattern.window, used_keys, key_counts, padding)
    blind = None
    if padding is not None:
        blind = _blind_queries(pattern, padding, torch.arange(q_length, device=device) + (q_offset - kv_offset))
    return Visibility(shape, pattern.causal, pattern.window, used_keys, key_counts, padding, None, blind, last_packed)


def _spans(pattern: patterns.Pattern, table: torch.Tensor, positions: torch.Tensor, attention_mask: Any) -> Any:
    """[B, Tq, 2], in positions; None if some query's keys are not one run."""
    if pattern.chunk:
        return spans.in_chunks(positions, pattern.chunk, table)
    if not _can_read(table):
        return None
    padding = _padding(attention_mask, 0, table.shape[1])
    is_real = torch.ones_like(table, dtype=torch.bool) if padding is None else padding[:, 0, 0]
    found = spans.of_blocks(table.long(), is_real)
    if found is None:
        return None
    starts, ends = found[:, positions].unbind(-1)
    begins = torch.zeros_like(ends) + (0 if pattern.window is None else positions - pattern.window[0])
    return torch.stack([begins if pattern.window_cuts_blocks else begins.minimum(starts), ends], -1)


def _within(shape: Any, key_spans: torch.Tensor, padding: torch.Tensor | None, last_packed: Any) -> Visibility:
    if padding is not None and _can_read(padding) and padding.all():
        padding = None
    blind = None if padding is None else _see_only_padding(padding, *key_spans.unbind(-1))
    return Visibility(shape, False, None, shape[3], None, padding, None, blind, last_packed, key_spans)


def _padding(attention_mask: torch.Tensor | None, first: int, count: int) -> torch.Tensor | None:
    if attention_mask is None:
        return None
    keys = masking_utils.prepare_padding_mask(attention_mask, count, first)[:, None, None, first : first + count]
    return keys.bool()


def _blind_queries(pattern: patterns.Pattern, padding: torch.Tensor, places: torch.Tensor) -> torch.Tensor | None:
    """[B, Tq], or None if every query sees a key. `places` are the queries' own among the keys."""
    keys = padding.shape[-1]
    left, right = pattern.window or (keys + len(places),) * 2
    return _see_only_padding(padding, places - left, places + (0 if pattern.causal else right) + 1)


def _see_only_padding(padding: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> torch.Tensor | None:
    before = torch.nn.functional.pad(padding[:, 0, 0].cumsum(1), (1, 0))
    first, end = (before.gather(1, x.clamp(0, padding.shape[-1]).expand(len(before), -1)) for x in (first, end))
    blind = first == end
    return None if _can_read(blind) and not blind.any() else blind


def _can_read(tensor: torch.Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.is_meta)
