"""The matrix's steps, which run in a worker's process: one op's builds, or one case."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import torch

from portakern import inspection, ops, suite
from portakern.runtime import compilers, dispatch, settings, targets
from portakern.runtime.drivers.simulator import SimulatedDevice
from portakern.runtime.targets import Target
from portakern.tools import provenance
from portakern.tools.matrix.plan import Job
from portakern.tools.matrix.report import Result, Status


def result(
    op: str, case: str, status: Status, message: str = "", seconds: float = 0.0, worst: float | None = None
) -> Result:
    worst = worst if worst is not None and math.isfinite(worst) else None
    return Result(
        op=op, case=case, status=status, worst=worst, message=message, seconds=round(seconds, 3), departures=[]
    )


def describe(job: Job) -> dict[str, Any]:
    """The fields of its series that tell what will build or run the job. Raises ToolchainError if nothing can.

    Asking first matters, because a case with empty tensors launches nothing, and would pass with no compiler.
    """
    with job.scope():
        if job.level == "compiled":
            target = _offline_target(job)
            return {"by": compilers.describe(compilers.offline(target), target)}
        site = dispatch.site_of(torch.device(job.device))
        compiler = site.device.compiler()
        compiler.options(site.target)
        if isinstance(site.device, SimulatedDevice):
            site.device.worker.start()
        by = f"{job.device_name or site.device.name}; built by {compilers.describe(compiler, site.target)}"
        if site.contact is None:
            return {"by": by}
        # The cases may well pass under an older lowering, which must not hide that.
        failures = [result("header", "self-test", "failed", " ".join(site.contact.failures))]
        return {"by": by, "device": provenance.device(site), "results": failures if site.contact.failures else []}


def build(job: Job, op: str) -> list[Result]:
    with job.scope():
        target, start = _offline_target(job), time.perf_counter()
        report, labels = inspection.inspect_op(op, target), ops.FAMILIES[op].examples
    results = []
    for label in labels:
        prefix = f"{label}: "
        problems = [problem.removeprefix(prefix) for problem in report.problems if problem.startswith(prefix)]
        status: Status = "failed" if problems else "passed"
        if label in report.kernels and report.kernels[label].matrix_instructions is None and len(problems) == 1:
            status = "skipped"  # all that is wrong is that there is no disassembler
        results.append(result(op, label, status, "; ".join(problems), (time.perf_counter() - start) / len(labels)))
    return results


def run_case(job: Job, case: suite.Case, memory_fraction: float = 1.0) -> list[Result]:
    """Raises torch.OutOfMemoryError if the case needs more than that part of a GPU's memory."""
    if job.device != "cpu":
        torch.cuda.set_device(job.device)
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    with job.scope():
        site = dispatch.site_of(torch.device(job.device))
        departures = site.device.departures if isinstance(site.device, SimulatedDevice) else set()
        departures.clear()
        with provenance.noting_kernels() if site.contact else contextlib.nullcontext(None) as kernels:
            outcome = suite.run(case, job.device)
    if site.contact and site.contact.failures:
        departures.add(f"it has {site.target.instructions}")
    measured = outcome.status == "passed" or (outcome.status == "failed" and outcome.worst > 1)
    done = result(
        case.op, case.name, outcome.status, outcome.message, outcome.seconds, outcome.worst if measured else None
    )
    done["departures"] = sorted(departures)
    if kernels is not None:
        done["kernels"] = kernels
    return [done]


def is_usable(device: str) -> bool:
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def _offline_target(job: Job) -> Target:
    return targets.find(job.target).restricted(settings.current().settings.lowering)
