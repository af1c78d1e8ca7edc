"""One layer's attention in continuous batching, where a batch is one row of every request's new tokens."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from portakern.ops import checks
from portakern.ops.attention import attention
from portakern.ops.attention.cache_append import cache_append

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
IS_SUPPORTED = RELEASE >= (5, 17)  # older caches, as 5.12's, give a sliding layer the wrong keys


def attend(
    module: Any, q: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: dict[str, Any], **options: Any
) -> torch.Tensor:
    """q and the result are [T, H, D], and key and value [1, Hkv, T, D]. `batch` is what Transformers adds to a call."""
    k, v = _through_cache(module.layer_idx, key, value, batch)
    layer_type, key_offsets = type_of_layer(module.config, module.layer_idx), batch["cu_seq_lens_k"]
    if isinstance(key_offsets, dict):
        key_offsets = key_offsets[layer_type]
    # As the cache decides it. Not every model tells the attention function of its window.
    window = (module.config.sliding_window - 1, 0) if layer_type == "sliding_attention" else None
    options.update(causal=True, window=window)
    if batch.get("block_table") is None:
        return attention(q, k, v, cu_seqlens_q=batch["cu_seq_lens_q"], cu_seqlens_k=key_offsets, **options)
    return _decode(q, k, v, batch["k_cache"], batch["v_cache"], key_offsets, batch["block_table"], options)


@torch.compiler.disable  # keys and values are overlapping views of one tensor, which a traced graph would copy
def _decode(
    q: Any, k: Any, v: Any, k_cache: Any, v_cache: Any, key_offsets: Any, table: Any, options: dict[str, Any]
) -> torch.Tensor:
    """Each request has one token. One that only pads the batch has no keys, so it writes nothing and gives zeros."""
    lengths = key_offsets.diff()
    new = k[:, None], v[:, None], lengths - 1, table
    if checks.reads_indices():  # which would take padding for a token with no place
        new = tuple(x[lengths > 0] for x in new)
    cache_append(k_cache, v_cache, *new)
    return attention(q[:, None], k_cache, v_cache, kv_lens=lengths, block_table=table, **options)[:, 0]


def type_of_layer(config: Any, layer: int) -> str:
    if getattr(config, "layer_types", None) is not None:
        return config.layer_types[layer]
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def _through_cache(layer: int, key: Any, value: Any, batch: dict[str, Any]) -> tuple[Any, Any]:
    """Does what the layer itself does from Transformers 5.24 on, and returns [T, Hkv, D] twice.

    With a block table, those are the new tokens, and `batch` gets this layer's table and pages. Without one, the new
    tokens are stored, and those are all the keys and values of each request, end to end.
    """
    cache, tables = batch.get("cache"), batch.get("block_table")
    if cache is None:
        pass
    elif RELEASE >= (5, 19):
        key, value = cache.update(key, value, layer, batch)
    elif tables is None:
        return cache.update(key, value, layer, batch["read_index"], batch["write_index"])
    else:
        group, k_cache, v_cache = _pages(cache, layer)
        batch.update(block_table=tables[group], k_cache=k_cache, v_cache=v_cache)
    return key[0].transpose(0, 1), value[0].transpose(0, 1)


def _pages(cache: Any, layer: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The layer's group, and its keys and values as [pages, page_size, Hkv, D]."""
    if RELEASE >= (5, 18):
        return cache.get_cache_for_block_table(layer)
    (group, place), shape = cache.layer_index_to_group_indices[layer], (-1, cache.block_size)
    return group, cache.key_cache[place].unflatten(0, shape), cache.value_cache[place].unflatten(0, shape)
