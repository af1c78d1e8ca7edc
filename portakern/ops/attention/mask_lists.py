"""Finds which tiles a mask leaves visible, so that the kernels skip the others."""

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
    assert problem.extras.mask is not None
    mask = problem.expanded(problem.extras.mask)
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # what repeats is looked at once
    own_group = min(group, mask.shape[1])
    states = plan.empty(tuple(map(ceil_div, mask.shape, (1, own_group, queries, keys))), torch.uint8)
    plan.launch(
        templates.kernel("attention/mask_tiles", mask_element=mask.dtype), mask=mask, states=states, group=own_group,
        queries=queries, keys=keys, grid=states.numel(),
    )  # fmt: skip

    tiles = (ceil_div(problem.queries, queries), ceil_div(problem.keys, keys))
    (kept, passed), by_job = (tiles[::-1], states.mT) if keeps_keys else (tiles, states)
    lists, rows = plan.empty((*by_job.shape[:3], 2 * passed + 1), torch.int32), math.prod(by_job.shape[:3])
    plan.launch(
        templates.kernel("attention/mask_lists"), states=by_job.expand(-1, -1, -1, passed), lists=lists, rows=rows,
        grid=ceil_div(rows, 128),
    )  # fmt: skip
    return lists.expand(problem.batch, problem.heads // group, kept, -1)
