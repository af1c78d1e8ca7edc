"""One call's sizes and options, and the config and arguments that they give the kernels' shared headers."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch

from portakern.ops.attention import validation
from portakern.ops.attention.options import UNBOUNDED, Extras, Options
from portakern.ops.sizes import ceil_div, range_top
from portakern.runtime import settings
from portakern.runtime.arguments import is_source
from portakern.runtime.dispatch import Site

_LEAST_SHARERS, _FEW_ENTRIES = 8, 2**22


def by_head(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels' view, [B, H, T, D]. A packed batch is one batch row."""
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and settings.allows_tf32()


def keeps_residual(q: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Whether the backward pass needs what rounding took from the lse, which shows in fp32 and beside a huge mask."""
    return q.dtype == torch.float32 or (mask is not None and mask.dtype != torch.bool)


def _dtype(tensor: torch.Tensor | None, otherwise: torch.dtype = torch.int32) -> torch.dtype:
    return otherwise if tensor is None else tensor.dtype


class Problem:
    def __init__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, options: Options, varies: bool = False,
        values_in_keys: bool = False,
    ) -> None:  # fmt: skip
        """With `varies`, it stands for every number of keys in this one's range."""
        self.cache_dtype, self.values_in_keys = k.dtype, values_in_keys
        self.extras, self.options, self.dtype = extras, options, q.dtype
        self.batch, self.heads, self.queries, self.head_size = by_head(q).shape
        self.kv_heads, self.value_size = v.shape[-2:]
        self.group = max(self.heads // max(self.kv_heads, 1), 1)
        self.page_size = 0 if extras.block_table is None else k.shape[1]
        self.keys = validation.key_rows(k, extras) if k.numel() else 0
        self._most_keys = range_top(self.keys) if varies else self.keys
        if self.heads == 0:
            self.queries = 0
        self.packed = extras.cu_seqlens_q is not None
        self.has_one_query = self.queries == 1 and not self.packed and q.stride(-2) > 0
        self.sequences = self.batch if extras.cu_seqlens_q is None else len(extras.cu_seqlens_q) - 1
        self.scale = self.head_size**-0.5 if options.scale is None else options.scale
        self.keeps_residual = keeps_residual(q, extras.mask)
        self.statistic_rows = 2 + self.keeps_residual
        self.adds_mask = extras.mask is not None and extras.mask.dtype != torch.bool

        # Only the device knows a packed batch's lengths, so tiles are chosen for their mean.
        parts = max(self.sequences, 1) if self.packed else 1
        self.usual_queries = ceil_div(self.queries, parts)
        self.usual_keys = self.keys if self.page_size else ceil_div(self._most_keys, parts)

    @property
    def rescores(self) -> bool:
        """Whether the scale cannot be folded into the softmax's exp2."""
        biased = self.adds_mask or self.extras.alibi_slopes is not None
        return biased or self.options.softcap > 0 or self.dtype == torch.float32 or not self.scale > 1e-30

    @property
    def is_masked(self) -> bool:
        return self.extras.mask is not None or self.extras.key_spans is not None

    @property
    def is_quantized(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def has_matrix_mask(self) -> bool:
        """Whether a ring could load the mask, which has 16 bits for each query and key."""
        mask = self.extras.mask
        if mask is None or self.extras.key_spans is not None or not mask.itemsize == self.cache_dtype.itemsize == 2:
            return False
        return self.queries > 1 and self.keys > 0 and is_source(self.expanded(mask))

    @property
    def is_worth_listing(self) -> bool:
        """Whether to look for tiles that the mask hides. A bias that few heads share is as slow to search as to add."""
        mask = self.extras.mask
        if mask is None or not self.adds_mask:
            return self.is_masked
        entries = math.prod(size for size, step in zip(mask.shape, mask.stride(), strict=True) if step)
        return entries <= max(self.batch * self.heads * self.queries * self.keys // _LEAST_SHARERS, _FEW_ENTRIES)

    @property
    def has_costly_scores(self) -> bool:
        """Whether each score takes enough work that a smaller tile must leave registers for it."""
        return self.is_masked or self.options.dropout_p > 0 or self.options.softcap > 0

    @property
    def is_uneven(self) -> bool:
        """Whether jobs may differ in length."""
        is_bounded = (self.options.left, self.options.right) != (UNBOUNDED, UNBOUNDED)
        return is_bounded or self.packed or self.extras.kv_lens is not None or self.is_masked

    @property
    def usual_visible_keys(self) -> int:
        left, right = self.options.left, self.options.right
        return (
            self.usual_keys if UNBOUNDED in (left, right) else min(self.usual_keys, left + right + self.usual_queries)
        )

    def slots(self, rows: int, tile_rows: int) -> int:
        """A bound on the tiles in a batch row: see kernels/lib/packed_batch.h."""
        return rows // tile_rows + self.sequences + 2 if self.packed else ceil_div(rows, tile_rows)

    def sections(
        self, site: Site, head_bytes: int, heads: int, jobs_per_head: int, grain: int = 1, last_rounds: int = 2
    ) -> dict[str, Any]:
        """Which heads' jobs run together: few enough for the cache, but at the end enough to even out their lengths."""
        grain *= site.target.chiplets  # a head's jobs then all fall to one of them
        total = max(self.batch * heads, 1)
        section = min(max(site.device.cache_bytes // 6 // max(head_bytes, 1), 1) * grain, total)
        last_jobs = last_rounds * site.device.multiprocessors if self.is_uneven else 1
        before_last = max(total - ceil_div(last_jobs, max(jobs_per_head, 1)), 0)
        return {"section": section, "last_start": before_last // section * section}

    def sequence_config(self) -> dict[str, Hashable]:
        extras = self.extras
        return {
            "packed": self.packed,
            "window": self.options.left != UNBOUNDED,
            "key_counts": extras.kv_lens is not None,
            "query_offset": _dtype(extras.cu_seqlens_q),
            "key_offset": _dtype(extras.cu_seqlens_k),
            "key_count": _dtype(extras.kv_lens),
        }

    def mask_config(self) -> dict[str, Hashable]:
        mask, spans = self.extras.mask, self.extras.key_spans
        of_spans = {"spans": spans is not None, "span_bound": _dtype(spans)}
        return {"mask": mask is not None, "mask_element": _dtype(mask, torch.bool), **of_spans}

    def key_spans(self) -> torch.Tensor | None:
        return None if self.extras.key_spans is None else self.extras.key_spans.expand(self.batch, self.queries, 2)

    def config(self, mask_lists: bool = False) -> dict[str, Hashable]:
        extras = self.extras
        return {
            **self.sequence_config(),
            "element": self.dtype,
            "tf32": allows_tf32(self.dtype),
            "softcap": self.options.softcap > 0,
            "alibi": extras.alibi_slopes is not None,
            "dropout": extras.seed is not None,
            "sinks": extras.sinks is not None,
            **self.mask_config(),
            "mask_lists": mask_lists,
            "scale_first": self.rescores,
            "keeps_residual": self.keeps_residual,
        }

    def sequence_arguments(self) -> dict[str, Any]:
        widest = max(self.queries, self._most_keys)
        left, right = (widest if side == UNBOUNDED else min(side, widest) for side in self.options[:2])
        sizes = {"queries": self.queries, "keys": self.keys, "left": left, "right": right}
        offsets = {"query_offsets": self.extras.cu_seqlens_q, "key_offsets": self.extras.cu_seqlens_k}
        return {**offsets, "key_counts": self.extras.kv_lens, **sizes, "top_left": self.options.top_left}

    def scoring_arguments(self, stages_mask: bool) -> dict[str, Any]:
        mask, slopes = self.extras.mask, self.extras.alibi_slopes
        softcap, dropout_p = self.options.softcap, self.options.dropout_p
        return {
            "mask": None if mask is None else self.expanded(mask),
            "staged_mask": self.expanded(mask) if stages_mask and mask is not None else None,
            "key_spans": self.key_spans(),
            "slopes": None if slopes is None else slopes.expand(self.sequences, self.heads),
            "seed": self.extras.seed,
            "scale": self.scale,
            "softcap": softcap,
            "scale_over_softcap": self.scale / softcap if softcap else 0.0,
            "kept_scale": 1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
            "drop_below": drop_threshold(dropout_p),
        }

    def expanded(self, like_mask: torch.Tensor) -> torch.Tensor:
        keys = self.keys if self.keys else like_mask.shape[-1] if like_mask.dim() else 1
        return like_mask.expand(self.batch, self.heads, self.queries, keys)


def drop_threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), 2**32 - 1)
