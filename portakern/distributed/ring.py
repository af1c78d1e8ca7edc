"""The processes of a group as a ring, and the tokens that each one holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LAYOUTS = ("contiguous", "zigzag")


class Run(NamedTuple):
    """Consecutive tokens."""

    position: int  # of the first, in the whole sequence
    row: int  # of the first, in its process's tensors
    length: int


class Ring:
    def __init__(self, group: Any, layout: str) -> None:
        if layout not in LAYOUTS:
            raise ValueError(f"layout must be 'contiguous' or 'zigzag', got {layout!r}")
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("context parallelism needs a process group: call torch.distributed.init_process_group")
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError("group must be one that this process belongs to")
        self.runs_each = 2 if layout == "zigzag" else 1

    def runs(self, rank: int, tokens: int) -> list[Run]:
        """Of a process that holds that many. Zigzag pairs an early run with a late one, which evens out causal work."""
        length = tokens // self.runs_each
        numbers = (rank, 2 * self.size - 1 - rank)[: self.runs_each]
        return [Run(number * length, n * length, length) for n, number in enumerate(numbers)]

    def pass_on(self, *tensors: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
        """Starts sending to the next process. The result waits for what the previous one sent."""
        if self.size == 1:
            return lambda: list(tensors)
        sent = [x.contiguous() for x in tensors]
        received = [torch.empty_like(x) for x in sent]
        following, previous = (dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1))
        transfers = [dist.P2POp(dist.isend, x, following, self.group) for x in sent]
        transfers += [dist.P2POp(dist.irecv, x, previous, self.group) for x in received]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> list[torch.Tensor]:
            for request in requests:
                request.wait()
            transfers.clear()  # which kept the sent tensors alive until now
            return received

        return wait

    def gathered(self, x: torch.Tensor) -> list[torch.Tensor]:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x, self.group)
        return parts
