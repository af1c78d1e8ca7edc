"""Carries a plan out, and records it as a run."""

from __future__ import annotations

import contextlib
import datetime
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch

from portakern.runtime import sources
from portakern.runtime.errors import ToolchainError
from portakern.tools.matrix import checks
from portakern.tools.matrix.plan import Job, Plan
from portakern.tools.matrix.report import ALL_KERNELS, Result, Run, Series, Status
from portakern.tools.matrix.worker import StepError, Worker

# Told of each step's results as they come, with their series, and whether they are the last of their op.
Listener = Callable[[Series, list[Result], bool], None]

_INTERRUPTED = "the run was interrupted"
_PACKAGES = ("portakern", "numpy", "cuda-bindings", "hip-python", "pyopencl")


def step_count(plan: Plan) -> int:
    return sum(1 for job in plan.jobs if not job.same_as for _ in _steps(plan, job))


def run(plan: Plan, listener: Listener = lambda *news: None) -> Run:
    """After an interrupt it returns what it has, marked as incomplete."""
    record = Run(
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
        complete=False,
        full=plan.full,
        machine={"name": platform.node(), "system": platform.platform(), "processor": platform.machine()},
        versions=_versions(),
        missing=plan.missing,
        series=[],
    )
    worker = Worker()
    try:
        for job in filter(plan.ops_of, plan.jobs):
            series = Series(target=job.target, variant=job.variant, level=job.level, by="", same_as=None, results=[])
            if job.same_as:
                series = next(s for s in record["series"] if (s["target"], s["level"]) == (job.same_as, job.level))
                record["series"].append({**series, "target": job.target, "same_as": job.same_as})
            else:
                record["series"].append(series)
                _fill(series, plan, job, worker, listener)
        record["complete"] = True
    except KeyboardInterrupt:
        pass
    finally:
        with contextlib.suppress(KeyboardInterrupt):  # it would cost the results
            worker.stop(wait=record["complete"])
    return record


def _steps(plan: Plan, job: Job) -> Iterator[tuple[str, str, Callable[..., list[Result]], Any]]:
    """Each one's op, name, function and argument."""
    for op in plan.ops_of(job):
        if job.level == "compiled":
            yield op, ALL_KERNELS, checks.build, op
        else:
            yield from ((op, case.name, checks.run_case, case) for case in plan.cases(job, op))


def _fill(series: Series, plan: Plan, job: Job, worker: Worker, listener: Listener) -> None:
    steps, done = list(_steps(plan, job)), 0
    try:
        obstacle = _begin(series, job, worker)
        for op, name, step, argument in steps:
            try:
                results = [checks.result(op, name, *obstacle)] if obstacle else worker.call(step, job, argument)
            except (ToolchainError, StepError) as error:
                results = [checks.result(op, name, *_outcome_of(error))]
            series["results"] += results
            done += 1
            listener(series, results, done == len(steps) or steps[done][0] != op)
            if not obstacle and job.device != "cpu" and any(result["status"] == "failed" for result in results):
                _replace_if_spoilt(worker, job)
    except KeyboardInterrupt:  # half an op's cases must not read as a level reached
        series["results"] += [checks.result(op, name, "skipped", _INTERRUPTED) for op, name, *_ in steps[done:]]
        raise


def _begin(series: Series, job: Job, worker: Worker) -> tuple[Status, str] | None:
    """Returns the outcome of all the job's steps, if none of them can run."""
    if job.unavailable:
        return "skipped", job.unavailable
    try:
        series["by"] = worker.call(checks.describe, job)
    except (ToolchainError, StepError) as error:
        return _outcome_of(error)
    return None


def _replace_if_spoilt(worker: Worker, job: Job) -> None:
    try:
        worker.call(checks.require_usable, job)
    except StepError:
        worker.stop()


def _outcome_of(error: Exception) -> tuple[Status, str]:
    return "skipped" if isinstance(error, ToolchainError) else "failed", str(error)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {**versions, "headers": sources.header_digest()[:12]}
