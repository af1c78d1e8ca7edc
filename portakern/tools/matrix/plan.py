"""Decides what the matrix runs: which targets, at which levels, with which cases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from portakern import ops, suite
from portakern.runtime import dispatch, settings, targets
from portakern.runtime.drivers import opencl, simulator
from portakern.runtime.targets import Target
from portakern.tools import capabilities
from portakern.tools.matrix.report import Level

# Where the vendors' own wmma libraries are built: one architecture for each form of matrix instruction.
ALIAS_BUILDS = ("sm_80", "sm_90a", "gfx90a", "gfx942", "gfx1100")
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "mma": {"lowering": "mma"},
    "mma_tma": {"lowering": "mma_tma"},
    "alias": {"lowering": "alias"},
    "plain copies": {"async_copy": False},
}
GPU, OPENCL = "gpu", "opencl"  # stand for the devices that are present


@dataclass(frozen=True)
class Job:
    """What makes one series."""

    target: str
    level: Level
    variant: str = ""
    device: str = "cpu"
    changes: dict[str, Any] = field(default_factory=dict)  # to the default settings
    device_name: str = ""  # in place of the driver's
    same_as: str | None = None
    unavailable: str = ""  # why all of it is skipped

    def scope(self) -> AbstractContextManager[None]:
        return _default_settings(**self.changes, **VARIANTS[self.variant])


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    ops: list[str]
    full: bool
    missing: dict[str, str]

    def cases(self, job: Job, op: str) -> list[suite.Case]:
        scale = suite.Scale.FULL if self.full and job.level != "simulated" else suite.Scale.QUICK
        return [case for case in suite.CASES if case.op == op and (case.scale <= scale or job.level == "hardware")]

    def ops_of(self, job: Job) -> list[str]:
        return [op for op in self.ops if (op in ops.FAMILIES if job.level == "compiled" else self.cases(job, op))]


def all_ops() -> list[str]:
    return list(dict.fromkeys([*ops.FAMILIES, *(case.op for case in suite.CASES)]))


def make(
    target_names: Sequence[str] = (), op_names: Sequence[str] = (), full: bool = False, checkout: Path | None = None
) -> Plan:
    """No names means all. Raises ValueError for a name that is unknown, or a simulator that cannot be used."""
    wanted_ops = [name.strip().lower() for name in op_names]
    if unknown := [name for name in wanted_ops if name not in all_ops()]:
        raise ValueError(f"unknown op {unknown[0]!r}; the known ones are {', '.join(all_ops())}")
    wanted = [targets.canonical_name(name) for name in target_names]
    with _default_settings():
        survey = capabilities.survey()
    gpus = [found for found in survey.devices if found.vendor in ("nvidia", "amd")]
    known = dict.fromkeys([*targets.TARGETS, *(found.arch for found in gpus), GPU, OPENCL])
    for name, given in zip(wanted, target_names, strict=True):
        if name not in known:
            raise ValueError(f"unknown target {given!r}; the known ones are {', '.join(known)}")

    def is_wanted(*names: str) -> bool:
        return not wanted or any(name in wanted for name in names)

    # Real GPUs come first, so that a run that is cut short has the evidence that only this machine can give.
    jobs = [job for found in _one_of_each(gpus) if is_wanted(found.arch, GPU) for job in _on_gpu(found)]
    if GPU in wanted and not gpus:
        reasons = [why for back_end, why in survey.missing.items() if back_end.startswith(("cuda", "hip"))]
        jobs.append(Job(GPU, "hardware", unavailable=" ".join(reasons)))
    rows = [target for target in targets.TARGETS.values() if is_wanted(target.name)]
    jobs += _without_gpu(rows)
    if checkout is not None:
        jobs += _simulated(rows, simulator.find_checkout(checkout))
    if is_wanted(OPENCL):
        jobs += _on_opencl(survey)
    return Plan(jobs, [op for op in all_ops() if not wanted_ops or op in wanted_ops], full, survey.missing)


def _default_settings(**changes: Any) -> AbstractContextManager[None]:
    """PORTAKERN_LOWERING and its like must not change what a row of the matrix means."""
    return settings.override(**{**vars(settings.Settings()), **changes})


def _one_of_each(devices: list[capabilities.Capabilities]) -> list[capabilities.Capabilities]:
    models: dict[tuple[str, str], capabilities.Capabilities] = {}
    for found in devices:
        models.setdefault((found.name, found.arch), found)
    return list(models.values())


def _on_gpu(found: capabilities.Capabilities) -> Iterator[Job]:
    """The self-test is left to the workers, which a fault may end."""
    architecture = dispatch.gpu(torch.device(str(found.device)).index).target
    lowerings: list[Target] = []
    for variant, config in VARIANTS.items():
        if (lowering := architecture.restricted(**config)) not in lowerings:
            lowerings.append(lowering)
            yield Job(found.arch, "hardware", variant, str(found.device))


def _without_gpu(rows: list[Target]) -> Iterator[Job]:
    emulated: dict[Target, str] = {}
    for target in rows:
        if target.vendor != "host":
            yield Job(target.name, "compiled")
        first = emulated.setdefault(replace(target, name=""), target.name)
        same_as = None if first == target.name else first
        yield Job(target.name, "emulated", changes={"emulate": target.name}, same_as=same_as)
        if target.name in ALIAS_BUILDS:
            yield Job(target.name, "compiled", "alias")


def _simulated(rows: list[Target], checkout: Path) -> list[Job]:
    names = [target.name for target in rows if target.name in simulator.FAMILIES]
    if not names:
        raise ValueError(f"the simulator runs {', '.join(simulator.FAMILIES)}, and none of them is among the targets")
    return [Job(name, "simulated", changes={"emulate": name, "simulator": checkout}) for name in names]


def _on_opencl(survey: capabilities.Survey) -> Iterator[Job]:
    devices = _one_of_each([found for found in survey.devices if found.vendor == "opencl"])
    for found in devices:
        index = int(str(found.device).partition(":")[2])
        handle = dispatch.opencl_device(index).handle
        name = f"{found.name} through {handle.platform.name}"
        if opencl.is_cpu(handle):  # not a GPU, so never `hardware`
            yield Job("opencl on a CPU", "emulated", changes={"opencl": index}, device_name=f"{name}, a CPU")
        else:
            yield Job(f"opencl on {found.name}", "hardware", changes={"opencl": index}, device_name=name)
    if not devices:
        reasons = [why for back_end, why in survey.missing.items() if back_end.startswith(OPENCL)]
        yield Job(OPENCL, "hardware", unavailable=" ".join(reasons))
