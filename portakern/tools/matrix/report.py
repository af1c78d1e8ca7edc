"""The JSON report. People keep these, so a field never changes its meaning, and unknown fields survive a merge."""

from __future__ import annotations

import json
import sys
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

FORMAT, VERSION = "portakern-matrix", 1
ALL_KERNELS = "all kernels"  # the case of a build that ended before there were results for each kernel

Level = Literal["compiled", "emulated", "simulated", "hardware"]
Status = Literal["passed", "failed", "skipped", "unsupported"]
LEVELS: tuple[Level, ...] = typing.get_args(Level)


class _MayHaveKernels(TypedDict, total=False):
    kernels: list[Any]  # on hardware. A series describes them, and each of its results has their numbers there


class _MayHaveDevice(_MayHaveKernels, total=False):
    device: dict[str, Any]  # on hardware


class Result(_MayHaveKernels):
    op: str
    case: str  # a case's name, or at the level `compiled` a kernel's label
    status: Status
    worst: float | None  # the largest share of the allowed error; None if there is no finite one
    message: str
    seconds: float
    departures: list[str]  # how the code that ran differs from what ships


class Series(_MayHaveDevice):
    """One target's results at one level."""

    target: str
    variant: str  # how the target was held back; empty if it was not
    level: Level
    by: str  # the compiler, or what ran the cases
    same_as: str | None  # a target with an identical lowering, whose results these are
    results: list[Result]


class Run(TypedDict):
    started: str
    complete: bool
    full: bool
    machine: dict[str, str]
    versions: dict[str, str]
    missing: dict[str, str]  # why a back end had no device
    series: list[Series]


class ReportError(ValueError):
    """A file is not a report that this release can read."""


def own_results(runs: Iterable[Run]) -> list[Result]:
    """Without those that are shown again for an identical lowering."""
    return [result for run in runs for series in run["series"] if not series["same_as"] for result in series["results"]]


def shortfall(runs: list[Run]) -> str | None:
    """Why the runs are no success, if they are not."""
    if failures := sum(result["status"] == "failed" for result in own_results(runs)):
        return f"{failures} failed"
    if not all(run["complete"] for run in runs):
        return "a run was interrupted"
    for run in runs:  # each by itself: a merge must not hide a runner that lost its GPU
        if not any(result["status"] == "passed" for result in own_results([run])):
            return f"nothing ran on {run['machine'].get('name', 'a machine')}"
    return None if runs else "nothing ran"


def document(runs: list[Run]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "passed": shortfall(runs) is None, "runs": runs}


def dumps(runs: list[Run]) -> str:
    return json.dumps(document(runs), indent=1, allow_nan=False) + "\n"


def merge(paths: Iterable[Path]) -> list[Run]:
    """Every run in those files, once."""
    runs: list[Run] = []
    for path in paths:
        runs += [run for run in load(path) if run not in runs]
    return runs


def load(path: Path) -> list[Run]:
    try:
        content = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not a JSON report, or is damaged: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ReportError(f"{path} is not a report of `portakern matrix`")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise ReportError(f"{path} has format version {version}, and this release reads {VERSION}: upgrade portakern")
    try:
        _check(version, Literal[1], "version")
        _check(content.get("runs"), list[Run], "runs")
    except ValueError as error:
        raise ReportError(f"{path} is damaged: {error}") from None
    return content["runs"]


def _finite(text: str) -> float:
    if not abs(float(text)) <= sys.float_info.max:
        raise ValueError(f"{text} is not a finite number")
    return float(text)


_KIND_NAMES = {str: "text", float: "a number", bool: "true or false", list: "a list", dict: "an object"}
_FIELDS = {
    record: {name: kind for name, kind in typing.get_type_hints(record).items() if name in record.__required_keys__}
    for record in (Result, Series, Run)
}


def _check(value: Any, kind: Any, where: str) -> None:
    """Holds a value to one of the annotations above."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _check(value, parts[0], where)
    if origin is Literal:
        if value not in parts:
            raise ValueError(f"{where} must be {' or '.join(map(str, parts))}, got {value!r:.40}")
        return None
    plain = dict if kind in _FIELDS else origin or kind
    found = float if type(value) is int and abs(value) <= sys.float_info.max else type(value)
    if found is not plain:
        raise ValueError(f"{where} must be {_KIND_NAMES[plain]}, got {value!r:.40}")
    for name, field in _FIELDS.get(kind, {}).items():
        if name not in value:
            raise ValueError(f"{where} has no {name!r}")
        _check(value[name], field, f"{where}.{name}")
    if origin is not None:
        for key, element in enumerate(value) if origin is list else value.items():
            _check(element, parts[-1], f"{where}[{key!r}]")
    return None
