"""Times each candidate tiling of the product kernels, to find those that beat the rule on this GPU."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
from dataclasses import dataclass, field

import torch

from portakern.ops import FAMILIES
from portakern.runtime import settings, tuning
from portakern.runtime.errors import CompileError
from portakern.tools.bench.measure import Contest, Row, SetUp, Workload, measure

LEAST_GAIN = 1.03  # less is within the noise of a timing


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
        search = settings.TileSearch(workload.kind)
        _try(dataclasses.replace(workload, shapes=[set_up]), search, device, Outcome(workload.label, ""))
        shapes.setdefault(search.decision, []).append(set_up)
    if len(shapes) == 1:
        return [workload]
    return [Workload(workload.kind, f"{workload.label}, choice {n}", part) for n, part in enumerate(shapes.values(), 1)]


def tune(workload: Workload, device: torch.device) -> Outcome:
    """The workload must be one of `by_choice`'s."""
    first = settings.TileSearch(workload.kind)
    outcome = Outcome(workload.label, "")
    _try(workload, first, device, outcome)
    outcome.decision = first.decision
    if not outcome.microseconds:  # with no time for the rule, nothing can be said to beat it
        return outcome
    for number in range(1, len(first.candidates)):
        _try(workload, settings.TileSearch(workload.kind, number), device, outcome)
    times = outcome.microseconds
    best = min(times, key=times.__getitem__)
    if (gain := next(iter(times.values())) / times[best]) >= LEAST_GAIN:
        outcome.winner, outcome.gain = best, gain
    return outcome


def _try(workload: Workload, search: settings.TileSearch, device: torch.device, outcome: Outcome) -> None:
    times, fault = [], None
    with settings.override(search=search):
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
    tiles = tuning.described(search.candidates[search.number]) if search.candidates else "the rule's"
    if fault:
        outcome.rejected[tiles] = fault
    else:
        outcome.microseconds[tiles] = statistics.geometric_mean(times)


def _without_peers(set_up: SetUp, device: torch.device) -> Contest:
    return dataclasses.replace(set_up(device), peers={})


WORKLOADS: dict[str, list[Workload]] = {
    name: [*itertools.chain(*family.gathered(family.bench, "WORKLOADS"))] for name, family in FAMILIES.items()
}
