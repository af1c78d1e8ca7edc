"""A benchmark row, and what comes of measuring it."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from portakern.suite.accuracy import Mismatch
from portakern.tools.bench import timing

Call = Callable[[], Any]


class UnavailableError(Exception):
    """Something that a row needs from another library does not work here."""


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, Call]
    error_share: Callable[[Any], float]  # of our result
    operations: float = 0
    moved_bytes: float = 0
    peer_work: dict[str, float] = field(default_factory=dict)  # as a multiple of ours, where it differs
    timer: Callable[[Call, torch.device], float] = timing.microseconds
    rounds: int = 1  # in each of which every side is timed in turn, so that a slow spell falls on all alike
    unit: str = ""  # what each time is for, if its rate is worth giving
    weighs: bool = False  # whether each side's peak memory on a GPU is measured too


@dataclass(frozen=True)
class Row:
    table: str
    shape: str
    set_up: Callable[[torch.device], Contest]

    def without(self, peers: Collection[str]) -> Row:
        """Peers are named in any case."""
        unwanted = {name.casefold() for name in peers}

        def set_up(device: torch.device) -> Contest:
            contest = self.set_up(device)
            return replace(
                contest, peers={n: call for n, call in contest.peers.items() if n.casefold() not in unwanted}
            )

        return replace(self, set_up=set_up)


SetUp = Callable[[torch.device], Contest]


@dataclass(frozen=True)
class Workload:
    """Shapes for which the rule mostly makes one choice. There are several, so that no winner suits just one."""

    kind: str
    label: str
    shapes: Sequence[SetUp]


@dataclass
class Result:
    table: str
    shape: str
    wrong: str | None = None  # a wrong result has no time
    skipped: str | None = None  # why our side could not run here
    microseconds: float | None = None
    rate: str = ""
    error_share: float | None = None
    peer_microseconds: dict[str, float] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)  # our rate over the peer's
    peer_rates: dict[str, str] = field(default_factory=dict)
    skipped_peers: dict[str, str] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # beyond the inputs: "portakern", and each peer


def measure(row: Row, device: torch.device) -> Result:
    torch.manual_seed(0)
    result = Result(row.table, row.shape)
    try:
        contest = row.set_up(device)
        result.error_share = contest.error_share(contest.ours())
        if result.error_share > 1:
            raise Mismatch(f"the error is {result.error_share:.3g} times what is allowed")
    except Mismatch as mismatch:
        result.wrong = str(mismatch)
        return result
    except (ImportError, UnavailableError, torch.OutOfMemoryError) as lack:
        result.skipped = _first_line(lack)
        return result

    times: list[float] = []
    peer_times: dict[str, list[float]] = {name: [] for name in contest.peers}
    for _ in range(contest.rounds):
        times.append(contest.timer(contest.ours, device))
        for name in list(peer_times):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    peer_times[name].append(contest.timer(contest.peers[name], device))
            except Exception as refusal:  # each library has its own way to say no
                result.skipped_peers[name] = _first_line(refusal)
                del peer_times[name]

    result.microseconds = took = statistics.median(times)
    if contest.operations:
        result.rate = f"{contest.operations / took / 1e6:.0f} Top/s"
    elif contest.moved_bytes:
        result.rate = f"{contest.moved_bytes / took / 1e6:.2f} TB/s"
    elif contest.unit:
        result.rate = f"{1e6 / took:.1f} {contest.unit}/s"
    for name, theirs in peer_times.items():
        result.peer_microseconds[name] = statistics.median(theirs)
        if contest.unit:
            result.peer_rates[name] = f"{1e6 / result.peer_microseconds[name]:.1f} {contest.unit}/s"
        result.speedups[name] = result.peer_microseconds[name] / contest.peer_work.get(name, 1) / took
    if contest.weighs and device.type == "cuda":
        sides = {"portakern": contest.ours, **{name: contest.peers[name] for name in peer_times}}
        result.peak_bytes = {name: _peak_bytes(call, device) for name, call in sides.items()}
    return result


def _peak_bytes(call: Call, device: torch.device) -> int:
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def mean_speedups(results: Iterable[Result]) -> dict[str, dict[str, float]]:
    """For each table and peer, the geometric mean over the rows that have that peer."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for peer, speedup in result.speedups.items():
            ratios.setdefault(result.table, {}).setdefault(peer, []).append(speedup)
    return {
        table: {peer: statistics.geometric_mean(xs) for peer, xs in peers.items()} for table, peers in ratios.items()
    }


def on_the_host(contest: Contest, peer: Call, rounds: int = 51) -> Contest:
    """The same call, judged beside torch's by how long it holds up the Python thread."""
    return Contest(contest.ours, {"torch": peer}, contest.error_share, timer=timing.host_microseconds, rounds=rounds)


def copy_of(tensor: torch.Tensor) -> Call:
    """The limit for an op that reads and writes that much."""
    other = torch.empty_like(tensor)
    return lambda: other.copy_(tensor)


def sample(count: int, device: torch.device, most: int = 64) -> torch.Tensor:
    """Indices spread from the first to the last, for results too large to check whole in fp64."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device=device).long()
