"""Carries a plan out, and records it as a run."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from portakern import suite
from portakern.tools import provenance
from portakern.tools.matrix import capacity, checks
from portakern.tools.matrix.plan import Job, Plan
from portakern.tools.matrix.pool import Pool
from portakern.tools.matrix.report import ALL_KERNELS, Result, Run, Series, Status
from portakern.tools.matrix.worker import StepError

# Told of each step's results as they come, with their series. If they end their op, also of all that op's results.
Listener = Callable[[Series, list[Result], list[Result]], None]

_INTERRUPTED = "the run was interrupted"


@dataclass
class _Step:
    """One case, or with none, an op's builds."""

    op: str
    case: suite.Case | None
    results: list[Result] = field(default_factory=list)

    def call(self, job: Job, memory_fraction: float) -> Callable[[], list[Result]]:
        if self.case is None:
            return partial(checks.build, job, self.op)
        return partial(checks.run_case, job, self.case, memory_fraction)

    def ended(self, status: Status, message: str) -> list[Result]:
        return [checks.result(self.op, self.case.name if self.case else ALL_KERNELS, status, message)]


class _Row:
    """A job's steps, which end in any order."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self.job = job
        self.series = Series(target=job.target, variant=job.variant, level=job.level, by="", same_as=None, results=[])
        self.steps = [
            _Step(op, case)
            for op in plan.ops_of(job)
            for case in ([None] if job.level == "compiled" else plan.cases(job, op))
        ]

    def note(self, step: _Step, outcome: list[Result] | Exception, listener: Listener) -> None:
        if isinstance(outcome, Exception):
            outcome = step.ended("failed" if isinstance(outcome, StepError) else "skipped", str(outcome))
        for result in (result for result in outcome if "kernels" in result):
            result["kernels"] = provenance.numbers_in(self.series.setdefault("kernels", []), result["kernels"])
        step.results = outcome
        of_op = [other.results for other in self.steps if other.op == step.op]
        listener(self.series, outcome, [result for results in of_op for result in results] if all(of_op) else [])

    def recorded(self) -> Series:
        """Half an op's cases must not read as a level reached."""
        results = [result for step in self.steps for result in step.results or step.ended("skipped", _INTERRUPTED)]
        results = [*self.series["results"], *results]
        return {**self.series, "results": [{**r, "message": provenance.without_paths(r["message"])} for r in results]}


def step_count(plan: Plan) -> int:
    return sum(len(row.steps) for row in _rows(plan))


def run(plan: Plan, listener: Listener = lambda *news: None, most_workers: int | None = None) -> Run:
    """After an interrupt it returns what it has, marked as incomplete."""
    record = Run(
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
        complete=False,
        full=plan.full,
        machine=provenance.machine(),
        versions=provenance.versions(),
        missing=provenance.without_paths(plan.missing),
        series=[],
    )
    rows = _rows(plan)
    with contextlib.suppress(KeyboardInterrupt):
        for _, alike in itertools.groupby(rows, lambda row: (row.job.device, row.job.level == "hardware")):
            _fill(list(alike), listener, most_workers)
    record["complete"] = all(step.results for row in rows for step in row.steps)
    begun = [row for row in rows if any(step.results for step in row.steps)]
    for job, row in itertools.product(plan.jobs, begun):
        if row.job is job or (row.job.target, row.job.level) == (job.same_as, job.level):
            record["series"].append({**row.recorded(), "target": job.target, "same_as": job.same_as})
    return record


def _rows(plan: Plan) -> list[_Row]:
    return [_Row(plan, job) for job in plan.jobs if plan.ops_of(job) and not job.same_as]


def _fill(rows: list[_Row], listener: Listener, most_workers: int | None) -> None:
    """Runs jobs that share a device."""
    for row in rows:
        for step in row.steps if row.job.unavailable else ():
            row.note(step, step.ended("skipped", row.job.unavailable), listener)
    if not (rows := [row for row in rows if not row.job.unavailable]):
        return
    room = capacity.of(rows[0].job, most_workers)
    count = min(room.workers, sum(len(row.steps) for row in rows))
    with Pool(count, max(capacity.cores() // count, 1), partial(checks.is_usable, rows[0].job.device)) as pool:
        for number, outcome in pool.run([partial(checks.describe, row.job) for row in rows]):
            if not isinstance(outcome, Exception):
                rows[number].series.update(outcome)
            else:
                for step in rows[number].steps:
                    rows[number].note(step, outcome, listener)
        waiting = [(row, step) for row in rows for step in row.steps if not step.results]
        while waiting:
            for number, outcome in pool.run([step.call(row.job, room.fraction(count)) for row, step in waiting]):
                if count == 1 or not isinstance(outcome, MemoryError):
                    row, step = waiting[number]
                    row.note(step, outcome, listener)
            # What ran out of memory gets twice the share, until it has the device to itself.
            if waiting := [(row, step) for row, step in waiting if not step.results]:
                pool.shrink(count := min(count // 2, len(waiting)))
