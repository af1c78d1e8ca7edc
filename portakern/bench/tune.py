"""Times each candidate tiling of the product kernels, to find those that beat the rule on this GPU."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from portakern import settings, tuning
from portakern.bench import attention, int8
from portakern.bench.measure import Contest, Row, measure
from portakern.errors import CompileError

LEAST_GAIN = 1.03  # less is within the noise of a timing

SetUp = Callable[[torch.device], Contest]


@dataclass(frozen=True)
class Workload:
    """Shapes for which the rule mostly makes one choice. There are several, so that no winner suits just one."""

    kind: str
    label: str
    shapes: Sequence[SetUp]


@dataclass
class Outcome:
    label: str
    decision: str
    microseconds: dict[str, float] = field(default_factory=dict)  # by tiles, the rule's first: the shapes' mean
    rejected: dict[str, str] = field(default_factory=dict)
    winner: str | None = None  # None if the rule stands
    gain: float = 1.0


def by_choice(workload: Workload, device: torch.device) -> list[Workload]:
    """Parts the shapes where the rule gives them different tiles on this GPU: a winner replaces one choice."""
    shapes: dict[str, list[SetUp]] = {}
    for set_up in workload.shapes:
        trial = tuning.Trial(workload.kind)
        _try(dataclasses.replace(workload, shapes=[set_up]), trial, device, Outcome(workload.label, ""))
        shapes.setdefault(trial.decision, []).append(set_up)
    if len(shapes) == 1:
        return [workload]
    return [Workload(workload.kind, f"{workload.label}, choice {n}", part) for n, part in enumerate(shapes.values(), 1)]


def tune(workload: Workload, device: torch.device) -> Outcome:
    """The workload must be one of `by_choice`'s."""
    first = tuning.Trial(workload.kind)
    outcome = Outcome(workload.label, "")
    _try(workload, first, device, outcome)
    outcome.decision = first.decision
    if not outcome.microseconds:  # with no time for the rule, nothing can be said to beat it
        return outcome
    for number in range(1, len(first.candidates)):
        _try(workload, tuning.Trial(workload.kind, number), device, outcome)
    times = outcome.microseconds
    best = min(times, key=times.__getitem__)
    if (gain := next(iter(times.values())) / times[best]) >= LEAST_GAIN:
        outcome.winner, outcome.gain = best, gain
    return outcome


def _try(workload: Workload, trial: tuning.Trial, device: torch.device, outcome: Outcome) -> None:
    times, fault = [], None
    with settings.override(trial=trial):
        for set_up in workload.shapes:
            try:
                result = measure(Row(workload.label, "", functools.partial(_without_peers, set_up)), device)
            except CompileError as error:
                fault = str(error).partition("\n")[0]
                break
            if result.microseconds is None:
                fault = f"WRONG: {result.wrong}" if result.wrong else f"skipped: {result.skipped}"
                break
            times.append(result.microseconds)
    tiles = tuning.described(trial.candidates[trial.number]) if trial.candidates else "the rule's"
    if fault:
        outcome.rejected[tiles] = fault
    else:
        outcome.microseconds[tiles] = statistics.geometric_mean(times)


def _without_peers(set_up: SetUp, device: torch.device) -> Contest:
    return dataclasses.replace(set_up(device), peers={})


def _attention(contest: Callable[..., Contest], D: int) -> list[SetUp]:
    shapes = ({"B": 8, "T": 1500, "causal": True}, {"B": 2, "T": 3072, "causal": False})
    return [functools.partial(contest, H=16, Hkv=4, D=D, **shape) for shape in shapes]


def _layers(**options: Any) -> list[SetUp]:
    return [functools.partial(int8.layer, M=M, N=8192, K=K, **options) for M, K in ((4096, 3072), (8192, 5120))]


WORKLOADS = {
    "attention": [
        Workload(f"attention {name}", f"attention {name}, D={D}", _attention(contest, D))
        for name, contest in (("forward", attention.forward), ("backward", attention.backward))
        for D in (64, 128)
    ],
    "int8": [
        Workload("int8", "int8, row scales", _layers(rotate=True)),
        Workload("int8", "int8, block scales", _layers()),
    ],
}
