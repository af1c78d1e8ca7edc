"""Plans and launches attention's forward pass."""

from __future__ import annotations

from typing import Any

import torch

from portakern import dispatch, settings
from portakern.kernel import Kernel
from portakern.ops import checks, merge, plans, templates
from portakern.ops.attention import tiles as tiling
from portakern.ops.attention import validation
from portakern.ops.attention.mask_lists import MaskLists
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem, allows_tf32, by_head
from portakern.targets import Target

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

_MOST_SPLITS = 64
_SHORT_QUERIES = 128  # beyond this, the partial results of split keys would outweigh the inputs

_plans = plans.Plans()


def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, options: Options) -> Results:
    """The output, the lse, and what rounding took from the lse if the backward pass needs that."""
    key = (settings.current(), options, allows_tf32(q.dtype), *map(plans.layout_of, (q, k, v, *extras)))
    plan = _plans.get(key) or _plans.add(key, _plan(q, k, v, extras, options))
    if checks.reads_indices():
        validation.check_values(q, k, extras, options.left, options.top_left)
    return plan(q, k, v, extras)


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
        self.slices = max(plans.ceil_div(problem.value_size, tiles.value_size), 1)
        self.heads = problem.heads // self.heads_in_tile
        self.slots = problem.slots(problem.queries * self.heads_in_tile, tiles.queries)
        self.lists_mask = problem.extras.mask is not None and self.heads_in_tile == 1 and problem.keys > tiles.keys

        busy = problem.sequences * self.heads * plans.ceil_div(rows, tiles.queries) * self.slices
        at_once = multiprocessors * (1 if target.persistent_blocks else 2)
        steps = plans.ceil_div(problem.usual_visible_keys, tiles.keys)
        self.splits = _splits(busy, at_once, steps) if is_short and tiles.resident == 1 else 1

    def kernel(self) -> Kernel:
        problem, pages = self.problem, self.problem.extras.block_table
        return templates.kernel(
            "attention/forward", **problem.config(self.lists_mask), **self.tiles.config(problem, self.target),
            group=problem.group, packs_heads=self.heads_in_tile > 1, one_query=self.one_query, split=self.splits > 1,
            slices=self.slices, page_size=problem.page_size, page=torch.int32 if pages is None else pages.dtype,
        )  # fmt: skip


def _splits(jobs: int, at_once: int, steps: int) -> int:
    """Into how many parts to cut the keys, so that too few jobs still fill the device."""

    def cost(splits: int) -> float:
        """In steps. A job's start and end take about two, and merging about as much again."""
        return plans.ceil_div(jobs * splits, at_once) * (plans.ceil_div(steps, splits) + 2) + 2 * (splits > 1)

    best = min(range(1, min(max(steps, 1), _MOST_SPLITS) + 1), key=cost)
    return best if cost(best) < 0.85 * cost(1) else 1


def _plan(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, options: Options) -> plans.Plan:
    validation.check(q, k, v, extras)
    site, problem = dispatch.site_of(q.device), Problem(q, k, v, extras, options)
    empty, dtype, (out_shape, lse_shape) = site.empty, q.dtype, result_shapes(q, v)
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

    def partial_results() -> Results:
        shape = (splits * rows[0], *rows[1:])
        lse, residual = empty(shape, dtype=torch.float32), empty(shape, dtype=torch.float32)
        return empty((*shape, out_shape[-1]), dtype=torch.float32), lse, residual

    out, *statistics = results()
    final = [by_head(out), *(None if values is None else values.view(rows) for values in statistics)]
    written = partial_results() if splits > 1 else final
    merge_splits = None
    if splits > 1:
        parts = [_by_part(x, splits) for x in written]
        merge_splits = merge.prepare(merge.kernel_for_splits(dtype), parts, final)

    lists = MaskLists(site, problem, tiles.queries, tiles.keys) if choice.lists_mask else None
    sources = plans.Sources(by_head, q, k, v)
    kv_bytes = problem.usual_keys * (problem.head_size + problem.value_size) * dtype.itemsize
    section = problem.section(site, kv_bytes, choice.heads, jobs_per_head, problem.group // choice.heads_in_tile)
    q, k, v = sources.viewed(q, k, v)
    if choice.one_query:  # its heads are then a plain matrix, which loads faster than gathered rows
        q = q.squeeze(2).unflatten(1, (-1, problem.group))
    launch = choice.kernel().prepare(
        q=q, k=k, v=v, out=written[0], lse=written[1], residual=written[2], sinks=extras.sinks,
        pages=extras.block_table, mask_lists=lists and lists.example(), **problem.sequence_arguments(),
        **problem.scoring_arguments(), batch=problem.batch, heads=choice.heads, slots=choice.slots, section=section,
        splits=splits, jobs=jobs,
    )  # fmt: skip

    def plan(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras) -> Results:
        final = results()
        out, lse, residual = partial_results() if merge_splits else final
        q, k, v = sources(q, k, v)
        launch(
            q=q, k=k, v=v, out=out, lse=lse, residual=residual, sinks=extras.sinks, pages=extras.block_table,
            mask_lists=lists(extras.mask) if lists else None, query_offsets=extras.cu_seqlens_q,
            key_offsets=extras.cu_seqlens_k, key_counts=extras.kv_lens, mask=extras.mask, slopes=extras.alibi_slopes,
            seed=extras.seed,
        )  # fmt: skip
        if merge_splits:
            merge_splits(outs=out, lses=lse, residuals=residual, out=final[0], lse=final[1], residual=final[2])
        return final

    return plan


def _by_part(values: Any, splits: int) -> torch.Tensor:
    return values.unflatten(0, (splits, -1))
