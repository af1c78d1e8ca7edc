"""Spreads steps over worker processes."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing import connection
from typing import Any

from portakern.tools.matrix.worker import Worker


class Pool:
    def __init__(self, count: int, threads: int, is_usable: Callable[[], bool]) -> None:
        self._new_worker = partial(Worker, threads, is_usable)
        self._workers = [self._new_worker() for _ in range(count)]  # all at once, as each takes seconds to import torch

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, error_type: type | None, *error: object) -> None:
        self.shrink(0, wait=error_type is None)

    def shrink(self, count: int, wait: bool = True) -> None:
        self._workers, leaving = self._workers[:count], self._workers[count:]
        with contextlib.ExitStack() as stack:  # after an interrupt, the rest are still stopped
            for worker in leaving:
                worker.connection.close()  # so that they exit side by side
                stack.callback(worker.stop, wait)

    def run(self, steps: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        """Each step's number and `Worker.outcome`, as they come.

        Neighbouring cases use the same kernels, which two workers would both compile if they ran them side by side.
        So each worker has a stretch of the steps. When that is done, it takes the far half of the longest that is left.
        """
        stretches: list[deque[int]] = [deque() for _ in self._workers]
        stretches[0].extend(range(len(steps)))
        running: dict[Worker, int] = {}
        while running or any(stretches):
            for place, own in enumerate(stretches):
                if self._workers[place] not in running and any(stretches):
                    if not own:
                        longest = max(stretches, key=len)
                        own.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
                    if self._workers[place].connection.closed:
                        self._workers[place] = self._new_worker()
                    running[self._workers[place]] = own.popleft()
                    self._workers[place].begin(steps[running[self._workers[place]]])
            seconds = min(worker.seconds_left() for worker in running)
            answered = connection.wait([worker.connection for worker in running], max(seconds, 0))
            for worker in [worker for worker in running if worker.connection in answered or worker.seconds_left() <= 0]:
                yield running.pop(worker), worker.outcome()
