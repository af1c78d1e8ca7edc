"""Finds which tiles a mask leaves visible, so that the kernels skip the others."""

from __future__ import annotations

import math
from typing import Any

import torch

from portakern.dispatch import Site
from portakern.kernel import Kernel
from portakern.ops import templates
from portakern.ops.attention.problem import Problem
from portakern.ops.sizes import ceil_div


def kernels(dtype: torch.dtype) -> tuple[Kernel, Kernel]:
    return templates.kernel("attention/mask_tiles", mask_element=dtype), templates.kernel("attention/mask_lists")


class MaskLists:
    """For jobs that keep a tile of queries, or with `keeps_keys` one of keys, and serve `group` heads."""

    def __init__(
        self, site: Site, problem: Problem, queries: int, keys: int, group: int = 1, keeps_keys: bool = False
    ) -> None:
        assert problem.extras.mask is not None
        mask = problem.expanded(problem.extras.mask)
        tiles = (ceil_div(problem.queries, queries), ceil_div(problem.keys, keys))
        whole = (problem.batch, problem.heads // group, *tiles)
        # What the mask repeats is looked at once.
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        group = min(group, mask.shape[1])
        self._empty = site.empty
        self._states_shape = tuple(map(ceil_div, mask.shape, (1, group, queries, keys)))
        states = site.empty(self._states_shape, dtype=torch.uint8)
        by_job = states.mT if keeps_keys else states
        kept, passed = tiles[::-1] if keeps_keys else tiles
        self._lists_shape = (*by_job.shape[:3], 2 * passed + 1)
        lists = site.empty(self._lists_shape, dtype=torch.int32)

        sort, gather = kernels(mask.dtype)
        rows = math.prod(by_job.shape[:3])
        self._sort = sort.prepare(
            mask=mask, states=states, group=group, queries=queries, keys=keys, grid=states.numel()
        )
        self._gather = gather.prepare(
            states=by_job.expand(-1, -1, -1, passed), lists=lists, rows=rows, grid=ceil_div(rows, 128)
        )
        self._by_job = (*whole[:2], kept, -1)

    def example(self) -> torch.Tensor:
        """Laid out as the attention kernels see the lists."""
        return self._empty(self._lists_shape, dtype=torch.int32).expand(self._by_job)

    def __call__(self, mask: Any) -> torch.Tensor:
        states = self._empty(self._states_shape, dtype=torch.uint8)
        lists = self._empty(self._lists_shape, dtype=torch.int32)
        self._sort(mask=mask, states=states)
        self._gather(states=states, lists=lists)
        return lists
