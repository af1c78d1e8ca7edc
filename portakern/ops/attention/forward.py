"""Plans attention's forward pass."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.attention import merge
from portakern.ops.attention import tiles as tiling
from portakern.ops.attention.mask_lists import visible_tiles
from portakern.ops.attention.options import Extras, Options, Scales
from portakern.ops.attention.problem import Problem, by_head
from portakern.ops.operands import as_source
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, range_top
from portakern.runtime.arguments import VECTOR_BYTES
from portakern.runtime.kernel import Kernel
from portakern.runtime.targets import KIB, Target

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

_MOST_SPLITS = 256
_SHORT_QUERIES = 128  # beyond this, the partial results of split keys would outweigh the inputs
_DRAFT_QUERIES = 12  # about the most that a step of speculative decoding checks
_STEP_BYTES = 32 * KIB  # of keys and values
_MOST_VARYING_KEYS = 2**28  # so that no range reaches the limit on lengths
_TABLE = Extras._fields.index("block_table") - 1  # among those after the mask
_NO_SCALES = Scales()
_VARYING = ("keys", "k", "v", "mask")


def key_range(q: Any, k: Any, v: Any, mask: Any, *others: Any) -> Hashable:
    """All that a plan assumes of k, v and the mask, if their lengths and strides can be written at launch.

    Generation meets a new number of keys at every token, so there one plan serves a whole range of them.
    """
    is_paged = others[_TABLE] is not None
    if is_paged or k.itemsize == 1 or q.shape[1] > (_DRAFT_QUERIES if mask is None else 1) or k.dim() != 4:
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
        self.slices = tiles.sides or max(ceil_div(problem.value_size, tiles.value_size), 1)
        self.jobs_across = 1 if tiles.sides else self.slices
        self.heads = problem.heads // self.heads_in_tile
        self.slots = problem.slots(problem.queries * self.heads_in_tile, tiles.queries)
        # Listing a mask's tiles takes two launches, which a few rows cannot win back.
        has_many_rows = self.heads_in_tile == 1 and problem.queries > 1
        self.lists_mask = problem.is_worth_listing and has_many_rows and problem.keys > tiles.keys

        busy = problem.sequences * self.heads * ceil_div(rows, tiles.queries) * self.jobs_across
        at_once = multiprocessors * max(tiles.resident, 1 if target.persistent_blocks else 2)
        steps = ceil_div(problem.usual_visible_keys, tiles.keys)
        may_split = is_short and (tiles.resident == 1 or problem.is_quantized)
        self.splits = _splits(busy, at_once, steps, _MOST_SPLITS) if may_split else 1

    def kernel(self) -> Kernel:
        problem, pages = self.problem, self.problem.extras.block_table
        return templates.kernel(
            "attention/forward", **problem.config(self.lists_mask), **self.tiles.config(problem, self.target),
            group=problem.group, packs_heads=self.heads_in_tile > 1, one_query=self.one_query, split=self.splits > 1,
            is_fp8=problem.cache_dtype == torch.float8_e4m3fn, slices=self.slices, page_size=problem.page_size,
            page=torch.int32 if pages is None else pages.dtype,
        )  # fmt: skip


@functools.lru_cache(1024)
def _splits(jobs: int, at_once: int, steps: int, most: int) -> int:
    """Into how many parts to cut the keys, so that too few jobs still fill the device."""

    def cost(splits: int) -> float:
        """In steps. A job's start and end take about two, and merging about as much again."""
        return ceil_div(jobs * splits, at_once) * (ceil_div(steps, splits) + 2) + 2 * (splits > 1)

    best = min(range(1, min(max(steps, 1), most) + 1), key=cost)
    return best if cost(best) < 0.85 * cost(1) else 1


def attend(
    plan: Plan, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, options: Options,
    scales: Scales = _NO_SCALES,
) -> Results:  # fmt: skip
    """The output, the lse, and what rounding took from the lse if the backward pass needs that."""
    if v.shape[-1] == 0:  # the lse is still defined
        zeros = plan.fill(plan.empty((*v.shape[:-1], 1), v.dtype))
        out, lse, residual = attend(plan, q, k, zeros, extras, options, scales)
        return plan.empty((*out.shape[:-1], 0), out.dtype), lse, residual
    varies = key_range(q, k, v, *extras) is not None
    problem = Problem(q, k, v, extras, options, varies, has_values_in_keys(plan, k, v, scales))
    site, (out_shape, lse_shape) = plan.site, result_shapes(q, v)
    out, lse = plan.empty(out_shape, q.dtype), plan.empty(lse_shape, torch.float32)
    residual = plan.empty(lse_shape, torch.float32) if problem.keeps_residual else None
    if lse.numel() == 0:
        return out, lse, residual
    kv_bytes = problem.usual_keys * (problem.head_size + problem.value_size) * k.itemsize
    is_one_step = problem.batch * problem.kv_heads * kv_bytes <= _STEP_BYTES * site.device.multiprocessors
    # A copy engine has nothing to overlap then, and describing each new k and v to it would hold up the host.
    is_brief = varies and extras.kv_lens is None and is_one_step
    if site.target.copy == "tma" and (
        is_brief or tiling.suits_lone_waves(problem, problem.usual_queries * problem.group)
    ):
        plan = plan.lowered_to(site.target.restricted("mma"))
        site = plan.site
    choice = Choice(problem, site.target, site.device.multiprocessors)
    tiles, splits, rows = choice.tiles, choice.splits, (problem.batch, problem.heads, problem.queries)
    jobs_per_head = choice.slots * splits * choice.jobs_across
    jobs = problem.batch * choice.heads * jobs_per_head
    checks.length("attention's number of tiles", jobs)

    written = final = [by_head(out), lse.view(rows), None if residual is None else residual.view(rows)]
    if splits > 1:
        written = [plan.empty((splits * rows[0], *rows[1:], *last), torch.float32) for last in (out_shape[-1:], (), ())]
    sections = problem.sections(site, kv_bytes, choice.heads, jobs_per_head, problem.group // choice.heads_in_tile)
    k_scale, v_scale = (x if x is None else by_head(x.expand(k.shape[:-1])[..., None])[..., 0] for x in scales)
    q, k = (as_bytes(as_source(plan, by_head(x))) for x in (q, k))
    v = k if tiles.sides else as_bytes(as_source(plan, by_head(v)))
    if choice.one_query:  # its heads are then a plain matrix, which loads faster than gathered rows
        q = q.squeeze(2).unflatten(1, (-1, problem.group))
    plan.launch(
        choice.kernel(), q=q, k=k, v=v, out=written[0], lse=written[1], residual=written[2], sinks=extras.sinks,
        pages=extras.block_table, k_scale=k_scale, v_scale=v_scale, **problem.sequence_arguments(),
        **problem.scoring_arguments(bool(tiles.mask_stages)),
        mask_lists=visible_tiles(plan, problem, tiles.queries, tiles.keys) if choice.lists_mask else None,
        batch=problem.batch, heads=choice.heads, slots=choice.slots, **sections, splits=splits, jobs=jobs,
        varying=(_VARYING, _lengths) if varies else None,
    )  # fmt: skip
    if splits > 1:
        merge.merge_splits(plan, [_by_part(x, splits) for x in written], final)
    return out, lse, residual


def has_values_in_keys(plan: Plan, k: torch.Tensor, v: torch.Tensor, scales: Scales) -> bool:
    """Whether the cache is latent: v is the view k[..., :Dv], with the same scales."""
    of_k, of_v = scales
    same_scales = (
        of_k is of_v if of_k is None or of_v is None else of_k.shape == of_v.shape and plan.is_front_of(of_v, of_k)
    )
    return plan.is_front_of(v, k) and same_scales


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    """Kernels take fp8 as int8."""
    return x.view(torch.int8) if x.dtype == torch.float8_e4m3fn else x


def _lengths(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *others: Any) -> tuple[Any, ...]:
    """The values of _VARYING, with k and v as `by_head` would view them."""
    B, keys, heads, D = k.shape
    (k0, k1, k2, _), (v0, v1, v2, _) = k.stride(), v.stride()
    of_mask = None if mask is None else (shape := (B, q.shape[2], 1, keys)) + mask.expand(shape).stride()
    return (keys,), (B, heads, keys, D, k0, k2, k1, 1), (B, heads, keys, v.shape[3], v0, v2, v1, 1), of_mask


def _by_part(values: Any, splits: int) -> torch.Tensor:
    return values.unflatten(0, (splits, -1))
