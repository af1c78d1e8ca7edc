"""A static cache for `generate` that keeps keys and values in int8."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from portakern.integrations.transformers.stand_ins import QuantizedStates
from portakern.ops.attention.cache_append import append_to_cache
from portakern.runtime import torch_internals

_TENSORS = ("keys", "values", "key_scales", "value_scales")


class Int8Layer(StaticLayer):
    """With a scale for each token and head."""

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        super().lazy_initialization(*(x[:, :, :0].to(torch.int8) for x in (key_states, value_states)))
        self.dtype, rows = key_states.dtype, (*key_states.shape[:2], self.max_cache_len)
        self.key_scales, self.value_scales = (key_states.new_zeros(rows, dtype=torch.float32) for _ in range(2))
        if not torch.compiler.is_compiling():
            torch_internals.mark_static_address(self.key_scales)
            torch_internals.mark_static_address(self.value_scales)

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys, values, key_scales, value_scales = (getattr(self, name) for name in _TENSORS)
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2).to(key_states.dtype)
        append_to_cache(
            keys.transpose(1, 2), values.transpose(1, 2), k, v, self.cumulative_length.expand(keys.shape[0]),
            k_scale=key_scales.mT, v_scale=value_scales.mT,
        )  # fmt: skip
        self.cumulative_length.add_(key_states.shape[2])
        dtype = value_states.dtype
        return QuantizedStates(keys, key_scales, dtype), QuantizedStates(values, value_scales, dtype)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for tensor in (getattr(self, name) for name in _TENSORS if self.is_initialized):
            tensor.copy_(tensor[beam_idx.to(tensor.device)])


class Int8Cache(StaticCache):
    """For `generate(past_key_values=...)`. It takes about half of a static cache's memory.

    Layers that are not attention keep their usual state, and so does a window under half of `max_cache_len`.
    """

    def __init__(self, config: Any, max_cache_len: int) -> None:
        if not isinstance(max_cache_len, int) or max_cache_len < 1:
            raise ValueError(f"max_cache_len must be a positive integer, got {max_cache_len!r}")
        super().__init__(config, max_cache_len)
        self._capacity, self._first = max_cache_len, None
        for n, layer in reversed(list(enumerate(self.layers))):
            if type(layer) in (StaticLayer, StaticSlidingWindowLayer) and 2 * layer.max_cache_len >= max_cache_len:
                self.layers[n], self._first = Int8Layer(max_cache_len), n

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        states = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx == self._first:  # attention would give NaN, of which greedy decoding still makes tokens
            has_room = self.layers[layer_idx].cumulative_length <= self._capacity
            torch_internals.assert_on_device(has_room, "the Int8Cache is full: give it a larger max_cache_len")
        return states
