"""Starts continuous batching for a model with our attention, as Transformers does for FlashAttention.

A model's own `generate_batch` goes by the attention's name. From 5.19 on it refuses every registered one, and it never
gives them a block table. So two of Transformers' classes are subclassed here, and nothing of its own is replaced.
"""

from __future__ import annotations

import copy
from typing import Any

from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, ContinuousMixin

from portakern.integrations.transformers import NAME, PAGED_NAMES
from portakern.integrations.transformers.paged import IS_SUPPORTED, RELEASE, type_of_layer
from portakern.ops import checks, sizes
from portakern.ops.attention.validation import PAGE_GRAIN

_DEFAULT_PAGES = 32  # for each request, as in Transformers. A batch with a longer request is read by indices
_BUILDS_MASKS = RELEASE < (5, 24)  # for any name with a mask builder: a wait for the GPU, for a mask that is not used


class ContinuousBatching(ContinuousMixin):
    """The model's `generate_batch`, `continuous_batching_context_manager` and `init_continuous_batching`."""

    def __init__(self, model: Any) -> None:
        if not IS_SUPPORTED:
            raise ImportError("continuous batching with our attention needs Transformers 5.17 or later")
        self.model = model
        self._manager: _Manager | None = None

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> _Manager:
        if (name := self.model.config._attn_implementation) not in (NAME, *PAGED_NAMES):
            raise ValueError(f"the model has attn_implementation={name!r}: load it with {NAME!r}")
        if self._manager is not None and self._manager.is_kept:
            self._manager.switch_to_cb_friendly_attn(self.model)
            return self._manager

        generation_config = copy.copy(generation_config or self.generation_config)
        if generation_config.eos_token_id is None:
            generation_config.eos_token_id = -1  # the manager's word for none
        asked = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
        self._manager = _Manager(self.model, generation_config, asked or ContinuousBatchingConfig(), workload_hints)
        return self._manager

    def destroy_cached_continuous_batching_manager(self) -> None:
        self.model.destroy_cached_continuous_batching_manager()
        self._manager = None


class _Manager(ContinuousBatchingManager):
    is_kept = False

    def __init__(self, model: Any, generation_config: Any, asked: Any, hints: Any) -> None:
        config, width = copy.copy(asked), _table_width(model.config.get_text_config(), asked, hints)
        config.max_blocks_per_request = 0  # or Transformers warns that it turns the table off
        # A compiled model may have graphs of its own, and checking indices waits for the GPU.
        rules_out_graphs = asked.varlen_compile_config or asked.decode_compile_config or checks.reads_indices()
        if asked.use_cuda_graph is None and model.device.type == "cuda" and not rules_out_graphs:
            config.use_cuda_graph = True
        super().__init__(model, generation_config, config, hints)

        resolved = self.continuous_batching_config
        resolved.max_blocks_per_request = width
        if asked.use_async_batching is None:
            # Its reset clears the inputs on one stream while the first batch arrives on another, and may clear that.
            resolved.use_async_batching = False

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = False) -> None:
        if _BUILDS_MASKS:
            model.set_attn_implementation(PAGED_NAMES[1])

    def stop(
        self, block: bool = True, timeout: float | None = None, keep_for_next_session: bool = False, **options: Any
    ) -> None:
        super().stop(block, timeout, keep_for_next_session, **options)
        self.is_kept = keep_for_next_session
        if _BUILDS_MASKS:
            self.model.set_attn_implementation(NAME)


def _table_width(model_config: Any, config: Any, hints: Any) -> int:
    """How many pages of a request the block table holds. 0 turns it off."""
    page_size = config.page_size if RELEASE >= (5, 18) else config.block_size
    if page_size % PAGE_GRAIN != 0:
        if config.max_blocks_per_request:
            raise ValueError(f"a block table needs pages of a multiple of {PAGE_GRAIN} tokens, got {page_size}")
        return 0
    if config.max_blocks_per_request is not None:
        return config.max_blocks_per_request
    if any(type_of_layer(model_config, layer) != "full_attention" for layer in range(model_config.num_hidden_layers)):
        return 0  # Transformers keeps a window's keys in a ring, which no table describes
    if hints is None or not hints.max_generated_length:
        return _DEFAULT_PAGES
    return sizes.ceil_div(hints.max_prompt_length + hints.max_generated_length, page_size) + 1
