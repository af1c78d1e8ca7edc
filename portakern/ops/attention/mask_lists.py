"""Finds which tiles a mask and key spans leave visible, so that the kernels skip the others."""

from __future__ import annotations

import math

import torch

from portakern.ops import templates
from portakern.ops.attention.problem import Problem
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div


def visible_tiles(
    plan: Plan, problem: Problem, queries: int, keys: int, group: int = 1, keeps_keys: bool = False
) -> torch.Tensor:
    """For jobs that keep a tile of queries, or with `keeps_keys` one of keys, and serve `group` heads."""
    mask, spans = problem.extras.mask, problem.key_spans()
    if mask is not None:
        mask = problem.expanded(mask)
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # what repeats is looked at once
    heads = 1 if mask is None else mask.shape[1]
    shape = mask.shape if spans is None and mask is not None else (problem.batch, heads, problem.queries, problem.keys)
    own_group = min(group, heads)
    states = plan.empty(tuple(map(ceil_div, shape, (1, own_group, queries, keys))), torch.uint8)
    plan.launch(
        templates.kernel("attention/mask_tiles", **problem.mask_config()), mask=mask, key_spans=spans, states=states,
        group=own_group, queries=queries, keys=keys, grid=states.numel(),
    )  # fmt: skip

    tiles = (ceil_div(problem.queries, queries), ceil_div(problem.keys, keys))
    (kept, passed), by_job = (tiles[::-1], states.mT) if keeps_keys else (tiles, states)
    lists, rows = plan.empty((*by_job.shape[:3], 2 * passed + 1), torch.int32), math.prod(by_job.shape[:3])
    plan.launch(
        templates.kernel("attention/mask_lists"), states=by_job.expand(-1, -1, -1, passed), lists=lists, rows=rows,
        grid=ceil_div(rows, 128),
    )  # fmt: skip
    return lists.expand(problem.batch, problem.heads // group, kept, -1)
