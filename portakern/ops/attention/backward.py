"""Plans attention's backward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from portakern.ops import checks, partial_sums, templates
from portakern.ops.attention import tiles as tiling
from portakern.ops.attention import validation
from portakern.ops.attention.mask_lists import visible_tiles
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem, by_head
from portakern.ops.operands import as_source
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.runtime.kernel import Kernel
from portakern.runtime.targets import Target

_PLAIN_TERMS = 64  # in one element of a mask's gradient. With more, fp32 results would show the additions' rounding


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
    if v.dtype in checks.BYTES:
        raise NotImplementedError(f"attention over a cache in {v.dtype} has no backward pass: multiply it out first")
    if max(q.shape[-1], v.shape[-1]) > validation.LARGEST_BACKWARD_HEAD:
        raise NotImplementedError(
            f"attention's backward pass takes head sizes up to {validation.LARGEST_BACKWARD_HEAD}, "
            f"got D={q.shape[-1]} and Dv={v.shape[-1]}"
        )


class Kernels:
    def __init__(
        self, problem: Problem, target: Target, multiprocessors: int, wants_mask: bool = False, repeatable: bool = False
    ) -> None:
        self._problem, self._target, self._wants_mask = problem, target, wants_mask
        self.tiles = tiling.backward_tiles(target, problem, multiprocessors, repeatable)
        # A job takes a whole group of heads, unless that leaves too few jobs to fill the device evenly.
        jobs = problem.sequences * problem.kv_heads * ceil_div(problem.usual_keys, self.tiles.keys)
        divisors = (parts for parts in range(1, problem.group) if problem.group % parts == 0)
        enough = multiprocessors * (3 if problem.is_uneven else 1.5)
        self.parts = next((parts for parts in divisors if jobs * parts >= enough), problem.group)
        mask, scores = problem.extras.mask, problem.batch * problem.heads * problem.queries * problem.keys
        is_long_sum = wants_mask and mask is not None and scores > _PLAIN_TERMS * mask.numel()
        self.compensates_mask = is_long_sum and problem.dtype == torch.float32 and not repeatable
        self.lists_mask = problem.is_worth_listing and problem.keys > 0
        left, right, top_left = problem.options[:3]
        inwards = right if top_left else left  # a single query stands at one end of the keys
        sees_one = problem.keys == 1 or left == right == 0 or (problem.queries == 1 and inwards == 0)
        may_see_one = sees_one or problem.packed or problem.extras.kv_lens is not None  # only the device knows those
        self._lone_keys = may_see_one and problem.extras.sinks is None

    def prepare(self) -> Kernel:
        config = self._problem.config()
        return templates.kernel("attention/prepare", **config, queries=self.tiles.queries, lone_keys=self._lone_keys)

    def main(self, for_keys: bool = True, for_queries: bool = True) -> Kernel:
        tiles = self.tiles.config(self._problem, self._target)
        turned = self.tiles.keeping_queries().config(self._problem, self._target)
        if not for_keys and self._target.persistent_blocks and turned["shared_bytes"] <= self._target.shared_limit:
            tiles = turned
        return templates.kernel(
            "attention/backward", **self._problem.config(self.lists_mask), **tiles,
            group=self._problem.group, parts=self.parts, for_keys=for_keys, for_queries=for_queries,
            lone_keys=self._lone_keys, mask_gradient=self._wants_mask and for_keys,
            compensates_mask=self.compensates_mask,
        )  # fmt: skip

    def finish(self) -> Kernel:
        shape = {
            "queries": self.tiles.queries,
            "slice": self.tiles.piece or self.tiles.slice,
            "waves": self.tiles.waves,
        }
        return templates.kernel(
            "attention/finish", **self._problem.sequence_config(), **shape, element=self._problem.dtype
        )


def gradients(plan: Plan, saved: Saved, extras: Extras, options: Options, wants_mask: bool) -> list[Any]:
    """Those of q, k, v, the mask and the sinks."""
    q, k, v, mask = *saved[:3], extras.mask
    if v.shape[-1] == 0:  # the lse still has gradients
        wide_v, out = (plan.fill(plan.empty((*x.shape[:-1], 1), v.dtype)) for x in (v, saved.out))
        padded = saved._replace(v=wide_v, out=out, out_gradient=out)
        dq, dk, _, *rest = gradients(plan, padded, extras, options, wants_mask)
        return [dq, dk, plan.empty(v.shape, v.dtype), *rest]
    repeatable = options.repeatable or torch.are_deterministic_algorithms_enabled()
    problem, wants_shift = Problem(q, k, v, extras, options), wants_mask and _mask_only_shifts(saved, extras)
    if tiling.is_too_wide(plan.site.target, problem):
        return _in_padded_floats(plan, saved, extras, options, wants_mask)
    wants_scores = wants_mask and not wants_shift
    kernels = Kernels(problem, plan.site.target, plan.site.device.multiprocessors, wants_scores, repeatable)
    tiles, rows = kernels.tiles, (problem.batch, problem.heads, problem.queries)
    slots, slices = problem.slots(problem.queries, tiles.queries), tiles.head_size // tiles.slice
    most_slots = max(slots, problem.slots(problem.keys, tiles.keys))
    checks.length("attention's number of tiles", problem.batch * problem.heads * most_slots * slices)

    dq = plan.empty(q.shape, q.dtype)
    dk, dv = (plan.empty((*x.shape[:-2], x.shape[-2] * kernels.parts, x.shape[-1]), q.dtype) for x in (k, v))
    d_sinks = None if extras.sinks is None else plan.empty(rows, torch.float32)
    d_mask = None
    if wants_scores and mask is not None:  # where it is broadcast, blocks add to one element in no fixed order
        shape = (problem.expanded(mask) if repeatable else mask).shape
        d_mask = plan.fill(plan.empty((*shape, 1 + kernels.compensates_mask), torch.float32))
    statistics = plan.empty((*rows[:2], slots * problem.statistic_rows, tiles.queries), torch.float32)
    query_sums = plan.empty((*rows[:2], slots, tiles.queries * tiles.head_size), torch.float32)

    out, out_gradient = (as_source(plan, by_head(x)) for x in (saved.out, saved.out_gradient))
    lse, residual, lse_gradient = (x if x is None or x.dim() == 3 else x[None] for x in (*saved[4:6], saved[7]))
    sequences, blocks = problem.sequence_arguments(), rows[0] * rows[1] * slots
    plan.launch(
        kernels.prepare(), out=out, out_gradient=out_gradient, lse=lse, residual=residual, lse_gradient=lse_gradient,
        sinks=extras.sinks, statistics=statistics, query_sums=query_sums, sink_gradient=d_sinks, **sequences,
        grid=blocks,
    )  # fmt: skip
    tensors = dict(
        {name: as_source(plan, by_head(x)) for name, x in zip("qkv", (q, k, v), strict=True)},
        out_gradient=out_gradient, statistics=statistics, query_sums=query_sums, k_gradient=by_head(dk),
        v_gradient=by_head(dv),
    )  # fmt: skip
    for aims in [(True, False), (False, True)] if repeatable else [(True, True)]:
        _main_pass(plan, problem, kernels, tensors, d_mask, *aims)
    plan.launch(
        kernels.finish(), query_sums=query_sums, q_gradient=by_head(dq), **sequences,
        scale=0.0 if _queries_only_shift(saved, extras) else problem.scale,
        grid=(blocks, tiles.head_size // (tiles.piece or tiles.slice)),
    )  # fmt: skip

    if wants_shift and d_sinks is not None:  # to raise all keys is to lower the sink
        d_mask = plan.call(lambda x, by_row: _like(x, -by_row.unsqueeze(-1)), mask, d_sinks)
    elif wants_shift:
        d_mask = plan.call(lambda x, *given: _like(x, _gradient_of_shift(*given)), mask, saved.lse, saved.lse_gradient)
    elif d_mask is not None:
        d_mask = plan.call(lambda x, sums: _like(x, _value_of(sums)), mask, d_mask)
    d_sinks = None if d_sinks is None else plan.call(lambda by_row: by_row.sum((0, 2)), d_sinks)
    return [dq, _summed(plan, dk, kernels.parts), _summed(plan, dv, kernels.parts), d_mask, d_sinks]


def _in_padded_floats(plan: Plan, saved: Saved, extras: Extras, options: Options, wants_mask: bool) -> list[Any]:
    """The one form in which a product can read both its factors where they lie."""

    def padded(x: torch.Tensor) -> torch.Tensor:
        wide = plan.fill(plan.empty((*x.shape[:-1], validation.LARGEST_BACKWARD_HEAD), torch.float32))
        plan.fill(wide[..., : x.shape[-1]], x)
        return wide

    wide = saved._replace(**{name: padded(getattr(saved, name)) for name in ("q", "k", "v", "out", "out_gradient")})
    if saved.residual is None:
        wide = wide._replace(residual=plan.fill(plan.empty(saved.lse.shape, torch.float32)))
    scale = saved.q.shape[-1] ** -0.5 if options.scale is None else options.scale
    *of_inputs, d_mask, d_sinks = gradients(plan, wide, extras, options._replace(scale=scale), wants_mask)
    pairs = zip(saved[:3], of_inputs, strict=True)
    return [*(plan.fill(plan.empty(x.shape, x.dtype), dx[..., : x.shape[-1]]) for x, dx in pairs), d_mask, d_sinks]


def _main_pass(
    plan: Plan, problem: Problem, kernels: Kernels, tensors: dict[str, Any], d_mask: Any, for_keys: bool,
    for_queries: bool,
) -> None:  # fmt: skip
    tiles, group = kernels.tiles, problem.group // kernels.parts if for_keys else 1
    lists = visible_tiles(plan, problem, tiles.queries, tiles.keys, group, for_keys) if kernels.lists_mask else None
    heads = problem.kv_heads * kernels.parts if for_keys else problem.heads
    slots = problem.slots(problem.keys, tiles.keys) if for_keys else problem.slots(problem.queries, tiles.queries)
    jobs_per_head = slots * (tiles.head_size // tiles.slice)
    passed_bytes = group * problem.usual_queries * tiles.head_size * (2 * problem.dtype.itemsize + 4)
    # Additions to dQ that miss the cache cost more than uneven ends do.
    sections = problem.sections(plan.site, passed_bytes, heads, jobs_per_head, last_rounds=1)
    plan.launch(
        kernels.main(for_keys, for_queries), **tensors, mask_lists=lists, **problem.sequence_arguments(),
        mask_gradient=None if d_mask is None else d_mask.expand(*problem.expanded(d_mask[..., 0]).shape, -1),
        **problem.scoring_arguments(bool(tiles.mask_stages)),
        batch=problem.batch, heads=heads, slots=slots, **sections, jobs=problem.batch * heads * jobs_per_head,
    )  # fmt: skip


def _queries_only_shift(saved: Saved, extras: Extras) -> bool:
    """Whether one key is expanded over all tokens, so that a query moves no weight, and nothing else counts."""
    return by_head(saved.k).stride(2) == 0 and extras.sinks is None and saved.lse_gradient is None


def _mask_only_shifts(saved: Saved, extras: Extras) -> bool:
    """Whether it is the same for all keys, and counts only through the lse or only against the sinks.

    With both, their two gradients could cancel.
    """
    is_level = extras.mask is not None and math.prod(extras.mask.shape[-1:]) == 1
    return is_level and (extras.sinks is None or saved.lse_gradient is None)


def _gradient_of_shift(lse: torch.Tensor, lse_gradient: torch.Tensor | None) -> torch.Tensor:
    """Such a mask's, as [B, H, Tq, 1]. Summed over the keys, the kernel's would be rounding noise."""
    of_rows = 0 * lse + (0 if lse_gradient is None else lse_gradient)  # a NaN stays one
    return of_rows.masked_fill(lse == -math.inf, 0).unsqueeze(-1)


def _value_of(sums: torch.Tensor) -> torch.Tensor:
    """Each may be followed by what its additions lost, which is NaN beside an infinity."""
    return sums[..., 0] if sums.shape[-1] == 1 else sums[..., 0] + sums[..., 1].nan_to_num(0)


def _like(mask: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.sum_to_size(mask.shape).to(mask.dtype)


def _summed(plan: Plan, gradient: torch.Tensor, parts: int) -> torch.Tensor:
    """From a gradient that has `parts` heads for each key head."""
    if parts == 1:
        return gradient
    shape = (*gradient.shape[:-2], gradient.shape[-2] // parts, gradient.shape[-1])
    return partial_sums.summed(plan, gradient.view(math.prod(shape[:-1]), parts, shape[-1]), shape, gradient.dtype)
