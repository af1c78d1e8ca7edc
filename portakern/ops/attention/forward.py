"""Plans and launches attention's forward pass."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from portakern import dispatch
from portakern.arguments import VECTOR_BYTES
from portakern.kernel import Kernel
from portakern.ops import checks, merge, templates
from portakern.ops.attention import tiles as tiling
from portakern.ops.attention.mask_lists import MaskLists
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem, by_head
from portakern.ops.op import Plan
from portakern.ops.operands import Sources
from portakern.ops.sizes import ceil_div, range_top
from portakern.targets import Target

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

_MOST_SPLITS = 64
_SHORT_QUERIES = 128  # beyond this, the partial results of split keys would outweigh the inputs
_DRAFT_QUERIES = 12  # about the most that a step of speculative decoding checks
_MOST_VARYING_KEYS = 2**28  # so that no range reaches the limit on lengths
_VARYING = ("keys", "k", "v", "mask")


def key_range(q: Any, k: Any, v: Any, mask: Any, *others: Any) -> Hashable:
    """All that a plan assumes of k, v and the mask, if their lengths and strides can be written at launch.

    Generation meets a new number of keys at every token, so there one plan serves a whole range of them.
    """
    is_paged = others[-1] is not None
    if is_paged or q.shape[1] > (_DRAFT_QUERIES if mask is None else 1) or k.dim() != 4:
        return None
    (B, keys, heads, D), (v_batch, v_keys, v_heads, Dv) = k.shape, v.shape
    (k0, k1, k2, k3), (v0, v1, v2, v3) = k.stride(), v.stride()
    ragged = (k0 | k1 | k2 | v0 | v1 | v2 | D | Dv) * k.itemsize | k.data_ptr() | v.data_ptr()
    if ragged % VECTOR_BYTES or not (k1 and v1 and Dv and k3 == v3 == 1 and 0 < keys == v_keys <= _MOST_VARYING_KEYS):
        return None
    of_mask = (
        None if mask is None else (mask.shape[:-1], mask.shape[-1:] == (keys,) or mask.shape, mask.dtype, mask.device)
    )
    return range_top(keys), B, heads, D, v_batch, v_heads, Dv, k.dtype, v.dtype, k.device, v.device, of_mask


def result_shapes(q: torch.Tensor, v: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*q.shape[:-1], v.shape[-1]), merge.lse_shape_of(q)


class Choice:
    """How a problem is cut into jobs on a target."""

    def __init__(self, problem: Problem, target: Target, multiprocessors: int) -> None:
        self.problem, self.target = problem, target
        is_short = problem.usual_queries <= _SHORT_QUERIES and problem.queries * problem.group <= checks.LONGEST
        # A group's heads share a tile when they would each leave most of one empty.
        self.heads_in_tile = problem.group if is_short and problem.usual_queries <= tiling.FEW_ROWS else 1
        self.one_query = self.heads_in_tile > 1 and problem.has_one_query
        rows = problem.usual_queries * self.heads_in_tile
        self.tiles = tiles = tiling.forward_tiles(target, problem, rows, multiprocessors)
        self.slices = max(ceil_div(problem.value_size, tiles.value_size), 1)
        self.heads = problem.heads // self.heads_in_tile
        self.slots = problem.slots(problem.queries * self.heads_in_tile, tiles.queries)
        # Listing a mask's tiles takes two launches, which a few rows cannot win back.
        has_many_rows = self.heads_in_tile == 1 and problem.queries > 1
        self.lists_mask = problem.extras.mask is not None and has_many_rows and problem.keys > tiles.keys

        busy = problem.sequences * self.heads * ceil_div(rows, tiles.queries) * self.slices
        at_once = multiprocessors * (1 if target.persistent_blocks else 2)
        steps = ceil_div(problem.usual_visible_keys, tiles.keys)
        self.splits = _splits(busy, at_once, steps) if is_short and tiles.resident == 1 else 1

    def kernel(self) -> Kernel:
        problem, pages = self.problem, self.problem.extras.block_table
        return templates.kernel(
            "attention/forward", **problem.config(self.lists_mask), **self.tiles.config(problem, self.target),
            group=problem.group, packs_heads=self.heads_in_tile > 1, one_query=self.one_query, split=self.splits > 1,
            slices=self.slices, page_size=problem.page_size, page=torch.int32 if pages is None else pages.dtype,
        )  # fmt: skip


@functools.lru_cache(1024)
def _splits(jobs: int, at_once: int, steps: int) -> int:
    """Into how many parts to cut the keys, so that too few jobs still fill the device."""

    def cost(splits: int) -> float:
        """In steps. A job's start and end take about two, and merging about as much again."""
        return ceil_div(jobs * splits, at_once) * (ceil_div(steps, splits) + 2) + 2 * (splits > 1)

    best = min(range(1, min(max(steps, 1), _MOST_SPLITS) + 1), key=cost)
    return best if cost(best) < 0.85 * cost(1) else 1


def plan(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, options: Options) -> Plan:
    """It gives the output, the lse, and what rounding took from the lse if the backward pass needs that."""
    varies = key_range(q, k, v, *extras) is not None
    site, problem = dispatch.site_of(q.device), Problem(q, k, v, extras, options, varies)
    dtype, (out_shape, lse_shape) = q.dtype, result_shapes(q, v)
    new_out, new_lse = site.allocator(out_shape, dtype), site.allocator(lse_shape, torch.float32)

    def results() -> Results:
        return new_out(), new_lse(), new_lse() if keeps_residual else None

    keeps_residual = problem.keeps_residual
    if 0 in lse_shape:
        return lambda *_: results()
    choice = Choice(problem, site.target, site.device.multiprocessors)
    tiles, splits, rows = choice.tiles, choice.splits, (problem.batch, problem.heads, problem.queries)
    jobs_per_head = choice.slots * splits * choice.slices
    jobs = problem.batch * choice.heads * jobs_per_head
    checks.length("attention's number of tiles", jobs)

    out, *statistics = results()
    final = [by_head(out), *(None if values is None else values.view(rows) for values in statistics)]
    written, merge_splits = final, None
    if splits > 1:
        shape = (splits * rows[0], *rows[1:])
        new_outs, new_lses = (site.allocator(shape + last, torch.float32) for last in (out_shape[-1:], ()))
        written = [new_outs(), new_lses(), new_lses()]
        parts = [_by_part(x, splits) for x in written]
        merge_splits = merge.prepare(merge.kernel_for_splits(dtype), parts, final)

    lists = MaskLists(site, problem, tiles.queries, tiles.keys) if choice.lists_mask else None
    sources = Sources(by_head, q, k, v)
    kv_bytes = problem.usual_keys * (problem.head_size + problem.value_size) * dtype.itemsize
    section = problem.section(site, kv_bytes, choice.heads, jobs_per_head, problem.group // choice.heads_in_tile)
    q, k, v = sources.viewed(q, k, v)
    if choice.one_query:  # its heads are then a plain matrix, which loads faster than gathered rows
        q = q.squeeze(2).unflatten(1, (-1, problem.group))
    launch = choice.kernel().prepare(
        q=q, k=k, v=v, out=written[0], lse=written[1], residual=written[2], sinks=extras.sinks,
        pages=extras.block_table, mask_lists=lists and lists.example(), **problem.sequence_arguments(),
        **problem.scoring_arguments(), batch=problem.batch, heads=choice.heads, slots=choice.slots, section=section,
        splits=splits, jobs=jobs, varying=_VARYING if varies else (),
    )  # fmt: skip

    def run(
        q: Any, k: Any, v: Any, mask: Any, sinks: Any, slopes: Any, seed: Any, query_offsets: Any, key_offsets: Any,
        key_counts: Any, pages: Any,
    ) -> Results:  # fmt: skip
        final = results()
        out, lse, residual = (new_outs(), new_lses(), new_lses()) if merge_splits else final
        lengths = _lengths(k, v, mask, rows) if varies else None
        if sources.copies:
            q, k, v = sources.viewed(q, k, v)
        launch(
            q=q, k=k, v=v, out=out, lse=lse, residual=residual, sinks=sinks, pages=pages,
            mask_lists=lists(mask) if lists else None, query_offsets=query_offsets, key_offsets=key_offsets,
            key_counts=key_counts, mask=mask, slopes=slopes, seed=seed, varying=lengths,
        )  # fmt: skip
        if merge_splits:
            merge_splits(outs=out, lses=lse, residuals=residual, out=final[0], lse=final[1], residual=final[2])
        return final

    return run


def _lengths(k: torch.Tensor, v: torch.Tensor, mask: Any, rows: tuple[int, int, int]) -> tuple[Any, ...]:
    """The values of _VARYING, with k and v as `by_head` would view them."""
    B, keys, heads, D = k.shape
    (k0, k1, k2, _), (v0, v1, v2, _) = k.stride(), v.stride()
    of_mask = None if mask is None else ((*rows, keys), mask.expand(*rows, keys).stride())
    return keys, ((B, heads, keys, D), (k0, k2, k1, 1)), ((B, heads, keys, v.shape[3]), (v0, v2, v1, 1)), of_mask


def _by_part(values: Any, splits: int) -> torch.Tensor:
    return values.unflatten(0, (splits, -1))
