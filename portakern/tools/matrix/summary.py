"""Boils runs down to tables of plain text: target by op, and machines case by case."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from portakern.runtime import targets
from portakern.tools.matrix.report import ALL_KERNELS, LEVELS, Level, Result, Run, Series, Status, own_results

_PRECEDENCE: tuple[Status, ...] = ("failed", "passed", "unsupported", "skipped")  # if two runs share a case
_MOST_FAILURES_NOTED = 3  # for one cell; the JSON and JUnit reports have them all
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]
    notes: list[str]  # cells point at them as [1], [2], ...


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey, or that XML cannot hold."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def row_name(series: Series) -> str:
    return series["target"] + (f" ({series['variant']})" if series["variant"] else "")


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


def tally(results: list[Result]) -> str:
    counts = Counter(result["status"] for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in _PRECEDENCE if counts[status]) or "no results"


def evidence(runs: list[Run]) -> Table:
    everything = [series for run in runs for series in run["series"] if series["results"]]
    ops = list(dict.fromkeys(result["op"] for result in own_results(runs)))
    order = {name: place for place, name in enumerate(targets.TARGETS)}
    everything.sort(key=lambda series: (order.get(series["target"], len(order)), series["target"], series["variant"]))
    table = Table(["target", *ops, "with"], [], [])
    for name in dict.fromkeys(map(row_name, everything)):
        row = sorted((s for s in everything if row_name(s) == name), key=lambda s: LEVELS.index(s["level"]))
        tools = dict.fromkeys(filter(None, map(_tool, row)))
        table.rows.append([name, *(_cell(row, op, table.notes) for op in ops), "; ".join(tools)])
    return table


def comparison(runs: list[Run]) -> Table | None:
    """Each case on each machine's GPUs. If no run had a GPU, on whatever each one ran."""
    ran = [
        (number, series)
        for number, run in enumerate(runs, 1)
        for series in run["series"]
        if series["level"] != "compiled" and not series["same_as"] and series["by"]
    ]
    compared = [(number, series) for number, series in ran if series["level"] == "hardware"] or ran
    if len({number for number, _ in compared}) < 2:
        return None
    outcomes = [{f"{r['op']}/{r['case']}": r for r in series["results"]} for _, series in compared]
    rows = []
    for case in dict.fromkeys(case for column in outcomes for case in column):
        results = [column.get(case) for column in outcomes]
        agree = len({result and result["status"] for result in results}) == 1
        rows.append([case, *map(_outcome, results), "yes" if agree else "NO"])
    names = [f"{row_name(series)} {series['level']}, run {number}" for number, series in compared]
    return Table(["case", *names, "agree"], rows, [])


def _outcome(result: Result | None) -> str:
    if result is None:
        return "not run"
    return result["status"] + ("" if result["worst"] is None else f" {result['worst']:.2f}")


def _tool(series: Series) -> str:
    if series["same_as"]:
        return f"emulated once, as {series['same_as']}"
    if series["level"] == "compiled" or series["level"] == "hardware" or series["target"] not in targets.TARGETS:
        return series["by"].partition("; built by ")[0]
    return ""


def _cell(row: list[Series], op: str, notes: list[str]) -> str:
    parts, errors = [], []
    for level in LEVELS:
        results = [r for series in row if series["level"] == level for r in series["results"] if r["op"] == op]
        errors += [result["worst"] for result in results if result["worst"] is not None]
        if by_case := _one_for_each_case(results):
            marks = [f"[{_number(note, notes)}]" for note in _notes(level, by_case)]
            parts.append(" ".join([_verdict(level, by_case), *marks]))
    return (", ".join(parts) or "-") + (f"; {max(errors):.2f}" if errors else "")


def _one_for_each_case(results: list[Result]) -> list[Result]:
    """What one machine had to skip, another may have run. A failure anywhere stands."""
    chosen: dict[str, Result] = {}
    for result in sorted(results, key=lambda result: _PRECEDENCE.index(result["status"])):
        chosen.setdefault(result["case"], result)
    # A machine with no compiler records one result for all of an op's kernels.
    if len(chosen) > 1 and ALL_KERNELS in chosen and chosen[ALL_KERNELS]["status"] == "skipped":
        del chosen[ALL_KERNELS]
    return list(chosen.values())


def _verdict(level: Level, results: list[Result]) -> str:
    counts = Counter(result["status"] for result in results)
    if counts["passed"] == len(results):
        return level
    if counts["failed"]:
        return f"FAILED {level} ({counts['failed']} of {len(results)})"
    unsupported = " ".join(result["message"] for result in results if result["status"] == "unsupported")
    lacking = dict.fromkeys(re.findall(r"the simulator lacks (\w+)", unsupported))
    cause = f"; lacks {' and '.join(lacking)}" if lacking else ""
    if counts["passed"]:
        return f"partly {level} ({counts['passed']} of {len(results)}{cause})"
    return f"{'unsupported' if counts['unsupported'] else 'skipped'} (not {level}{cause})"


def _notes(level: Level, results: list[Result]) -> list[str]:
    failures = [result for result in results if result["status"] == "failed"]
    notes = [f"Failed: {r['op']}/{r['case']}: {first_line(r['message'])}" for r in failures[:_MOST_FAILURES_NOTED]]
    for result in results:
        if result["status"] in ("skipped", "unsupported"):
            notes.append(f"{result['status'].capitalize()}: {first_line(result['message'])}")
    if departures := sorted({departure for result in results for departure in result["departures"]}):
        notes.append(f"The {level} code is not quite what ships: {'; '.join(departures)}.")
    return list(dict.fromkeys(notes))


def _number(note: str, notes: list[str]) -> int:
    if note not in notes:
        notes.append(note)
    return notes.index(note) + 1
