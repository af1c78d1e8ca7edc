"""Plans and launches attention's backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from portakern import dispatch
from portakern.kernel import Kernel
from portakern.ops import checks, partial_sums, templates
from portakern.ops.attention import tiles as tiling
from portakern.ops.attention import validation
from portakern.ops.attention.mask_lists import MaskLists
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem, by_head, sequence_tensors
from portakern.ops.op import Plan
from portakern.ops.operands import Sources
from portakern.ops.sizes import ceil_div
from portakern.targets import Target


class Saved(NamedTuple):
    """The forward pass's tensors, and the gradients of its results."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor
    residual: torch.Tensor | None
    out_gradient: torch.Tensor
    lse_gradient: torch.Tensor | None


def check(q: torch.Tensor, v: torch.Tensor, extras: Extras) -> None:
    if extras.block_table is not None:
        raise NotImplementedError("attention over a paged cache has no backward pass: gather the pages first")
    if max(q.shape[-1], v.shape[-1]) > validation.LARGEST_BACKWARD_HEAD:
        raise NotImplementedError(
            f"attention's backward pass takes head sizes up to {validation.LARGEST_BACKWARD_HEAD}, "
            f"got D={q.shape[-1]} and Dv={v.shape[-1]}"
        )


class Kernels:
    def __init__(self, problem: Problem, target: Target, multiprocessors: int, wants_mask: bool = False) -> None:
        self._problem, self._target, self._wants_mask = problem, target, wants_mask
        self.tiles = tiling.backward_tiles(target, problem)
        # A job takes a whole group of heads, unless that leaves too few jobs to fill the device evenly.
        jobs = problem.sequences * problem.kv_heads * ceil_div(problem.usual_keys, self.tiles.keys)
        divisors = (parts for parts in range(1, problem.group) if problem.group % parts == 0)
        self.parts = next((parts for parts in divisors if jobs * parts >= 1.5 * multiprocessors), problem.group)
        self.lists_mask = problem.extras.mask is not None and problem.keys > 0
        left, right, top_left = problem.options[:3]
        inwards = right if top_left else left  # a single query stands at one end of the keys
        sees_one = problem.keys == 1 or left == right == 0 or (problem.queries == 1 and inwards == 0)
        may_see_one = sees_one or problem.packed or problem.extras.kv_lens is not None  # only the device knows those
        self._lone_keys = may_see_one and problem.extras.sinks is None

    def prepare(self) -> Kernel:
        config = self._problem.config()
        return templates.kernel("attention/prepare", **config, queries=self.tiles.queries, lone_keys=self._lone_keys)

    def main(self, for_keys: bool = True, for_queries: bool = True) -> Kernel:
        return templates.kernel(
            "attention/backward", **self._problem.config(self.lists_mask),
            **self.tiles.config(self._problem, self._target),
            group=self._problem.group, parts=self.parts, for_keys=for_keys, for_queries=for_queries,
            lone_keys=self._lone_keys, mask_gradient=self._wants_mask and for_keys,
        )  # fmt: skip

    def finish(self) -> Kernel:
        shape = {name: getattr(self.tiles, name) for name in ("queries", "slice", "waves")}
        return templates.kernel(
            "attention/finish", **self._problem.sequence_config(), **shape, element=self._problem.dtype
        )


class _Buffers(NamedTuple):
    q_gradient: torch.Tensor
    k_gradient: torch.Tensor
    v_gradient: torch.Tensor
    mask_gradient: torch.Tensor | None
    sink_gradient: torch.Tensor | None
    statistics: torch.Tensor
    query_sums: torch.Tensor


def plan(saved: Saved, extras: Extras, options: Options, wants_mask: bool) -> Plan:
    """It gives the gradients of q, k, v, the mask and the sinks."""
    repeatable = options.repeatable or torch.are_deterministic_algorithms_enabled()
    q, k, v = saved[:3]
    validation.check(q, k, v, extras)
    check(q, v, extras)
    site, problem = dispatch.site_of(q.device), Problem(q, k, v, extras, options)
    wants_shift = wants_mask and _mask_only_shifts(extras)
    wants_mask = wants_mask and not wants_shift
    kernels = Kernels(problem, site.target, site.device.multiprocessors, wants_mask)
    tiles, rows = kernels.tiles, (problem.batch, problem.heads, problem.queries)
    slots, slices = problem.slots(problem.queries, tiles.queries), tiles.head_size // tiles.slice
    most_slots = max(slots, problem.slots(problem.keys, tiles.keys))
    checks.length("attention's number of tiles", problem.batch * problem.heads * most_slots * slices)
    empty, dtype, shapes = site.empty, q.dtype, [tuple(x.shape) for x in (q, k, v)]
    shapes[1:] = [(*shape[:-2], shape[-2] * kernels.parts, shape[-1]) for shape in shapes[1:]]
    statistics_shape = (*rows[:2], slots * problem.statistic_rows, tiles.queries)
    sums_shape = (*rows[:2], slots, tiles.queries * tiles.head_size)
    has_sinks, mask_shape = extras.sinks is not None, None
    if wants_mask and extras.mask is not None:
        # Where the mask is broadcast, blocks add to one element in no fixed order.
        mask_shape = tuple(problem.expanded(extras.mask).shape if repeatable else extras.mask.shape)

    new_dq, new_dk, new_dv = (site.allocator(shape, dtype) for shape in shapes)
    new_statistics, new_sums = (site.allocator(shape, torch.float32) for shape in (statistics_shape, sums_shape))

    def allocate() -> _Buffers:
        mask = None if mask_shape is None else empty(mask_shape, dtype=torch.float32).zero_()
        sinks = empty(rows, dtype=torch.float32) if has_sinks else None
        return _Buffers(new_dq(), new_dk(), new_dv(), mask, sinks, new_statistics(), new_sums())

    buffers = allocate()
    outputs = Sources(by_head, saved.out, saved.out_gradient)
    inputs = Sources(by_head, k, v, q)
    out, out_gradient = outputs.viewed(saved.out, saved.out_gradient)
    per_query = {name: x if x is None or x.dim() == 3 else x[None] for name, x in _per_query(saved).items()}
    sequences, blocks = problem.sequence_arguments(), rows[0] * rows[1] * slots
    prepare = kernels.prepare().prepare(
        out=out, out_gradient=out_gradient, **per_query, sinks=extras.sinks, statistics=buffers.statistics,
        query_sums=buffers.query_sums, sink_gradient=buffers.sink_gradient, **sequences, grid=blocks,
    )  # fmt: skip
    sources = dict(zip("kvq", inputs.viewed(k, v, q), strict=True), out_gradient=out_gradient)
    passes = [(True, False), (False, True)] if repeatable else [(True, True)]
    mains = [_Pass(site, problem, kernels, sources, buffers, *aims) for aims in passes]
    finish = kernels.finish().prepare(
        query_sums=buffers.query_sums, q_gradient=by_head(buffers.q_gradient), **sequences,
        scale=0.0 if _queries_only_shift(saved, extras) else problem.scale, grid=(blocks, slices),
    )  # fmt: skip

    sum_keys, sum_values = (_summing(site, gradient, kernels.parts) for gradient in buffers[1:3])

    def run(*tensors: Any) -> list[torch.Tensor | None]:
        saved, extras = Saved._make(tensors[: len(Saved._fields)]), Extras._make(tensors[len(Saved._fields) :])
        buffers, indices = allocate(), sequence_tensors(extras)
        out, out_gradient = outputs(saved.out, saved.out_gradient)
        prepare(
            out=out, out_gradient=out_gradient, **_per_query(saved), sinks=extras.sinks, statistics=buffers.statistics,
            query_sums=buffers.query_sums, sink_gradient=buffers.sink_gradient, **indices,
        )  # fmt: skip
        sources = dict(zip("kvq", inputs(saved.k, saved.v, saved.q), strict=True), out_gradient=out_gradient)
        for main in mains:
            main(sources, buffers, extras)
        finish(query_sums=buffers.query_sums, q_gradient=buffers.q_gradient, **indices)

        mask, sinks = _gradient_of_shift(saved) if wants_shift else buffers.mask_gradient, buffers.sink_gradient
        if mask is not None and extras.mask is not None:
            mask = mask.sum_to_size(extras.mask.shape).to(extras.mask.dtype)
        dq, dk, dv = buffers[:3]
        del buffers  # the fp32 sums make room for what follows
        return [dq, sum_keys(dk), sum_values(dv), mask, None if sinks is None else sinks.sum((0, 2))]

    return run


def _queries_only_shift(saved: Saved, extras: Extras) -> bool:
    """Whether one key is expanded over all tokens, so that a query moves no weight, and nothing else counts."""
    return by_head(saved.k).stride(2) == 0 and extras.sinks is None and saved.lse_gradient is None


def _mask_only_shifts(extras: Extras) -> bool:
    """Whether it is the same for all keys, and so moves the lse and no weight."""
    return extras.mask is not None and math.prod(extras.mask.shape[-1:]) == 1 and extras.sinks is None


def _gradient_of_shift(saved: Saved) -> torch.Tensor:
    """Such a mask's, as [B, H, Tq, 1]. Summed over the keys, the kernel's would be rounding noise."""
    of_rows = 0 * saved.lse + (0 if saved.lse_gradient is None else saved.lse_gradient)  # a NaN stays one
    return of_rows.masked_fill(saved.lse == -math.inf, 0).unsqueeze(-1)


def _summing(site: dispatch.Site, example: torch.Tensor, parts: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """What sums a gradient that has `parts` heads for each key head."""
    if parts == 1:
        return lambda gradient: gradient
    shape, dtype = (*example.shape[:-2], example.shape[-2] // parts, example.shape[-1]), example.dtype
    rows = example.flatten(0, -2).unflatten(0, (math.prod(shape[:-1]), parts))
    return partial_sums.prepare(site, rows, shape, dtype)


def _per_query(saved: Saved) -> dict[str, Any]:
    return {"lse": saved.lse, "residual": saved.residual, "lse_gradient": saved.lse_gradient}


class _Pass:
    """One launch of the main kernel."""

    def __init__(
        self, site: dispatch.Site, problem: Problem, kernels: Kernels, sources: dict[str, Any], buffers: _Buffers,
        for_keys: bool, for_queries: bool,
    ) -> None:  # fmt: skip
        tiles, group = kernels.tiles, problem.group // kernels.parts if for_keys else 1
        lists = MaskLists(site, problem, tiles.queries, tiles.keys, group, for_keys) if kernels.lists_mask else None
        heads = problem.kv_heads * kernels.parts if for_keys else problem.heads
        slots = problem.slots(problem.keys, tiles.keys) if for_keys else problem.slots(problem.queries, tiles.queries)
        jobs_per_head = slots * (tiles.head_size // tiles.slice)
        passed_bytes = group * problem.usual_queries * tiles.head_size * (2 * problem.dtype.itemsize + 4)
        # Additions to dQ that miss the cache cost more than uneven ends do.
        section = problem.section(site, passed_bytes, heads, jobs_per_head, least_rounds=1)
        mask_gradient = None if buffers.mask_gradient is None else problem.expanded(buffers.mask_gradient)
        self._launch = kernels.main(for_keys, for_queries).prepare(
            **sources, statistics=buffers.statistics, k_gradient=by_head(buffers.k_gradient),
            v_gradient=by_head(buffers.v_gradient), query_sums=buffers.query_sums, mask_gradient=mask_gradient,
            mask_lists=lists and lists.example(), **problem.sequence_arguments(), **problem.scoring_arguments(),
            batch=problem.batch, heads=heads, slots=slots, section=section, jobs=problem.batch * heads * jobs_per_head,
        )  # fmt: skip
        self._lists = lists

    def __call__(self, sources: dict[str, Any], buffers: _Buffers, extras: Extras) -> None:
        self._launch(
            **sources, statistics=buffers.statistics, k_gradient=buffers.k_gradient, v_gradient=buffers.v_gradient,
            query_sums=buffers.query_sums, mask_gradient=buffers.mask_gradient,
            mask_lists=self._lists(extras.mask) if self._lists else None, **sequence_tensors(extras), mask=extras.mask,
            slopes=extras.alibi_slopes, seed=extras.seed,
        )  # fmt: skip
