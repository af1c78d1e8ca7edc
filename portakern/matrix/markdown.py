"""The Markdown report, and the table alone for a page that holds it between two markers."""

from __future__ import annotations

import re

from portakern.matrix import report, summary
from portakern.matrix.report import Run

START, END = "<!-- portakern matrix: start -->", "<!-- portakern matrix: end -->"
LEGEND = "A cell gives the evidence levels reached, and then the worst error as a share of the allowed."

# An underscore inside a word is only text, and so are square brackets unless a link's second half follows.
_SPECIAL = re.compile(r"[\\`*<>&|~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def render(runs: list[Run]) -> str:
    problem = report.shortfall(runs)
    verdict = f"**Failed**: {_text(problem)}." if problem else "**Passed.**"
    parts = ["# portakern matrix", f"{verdict} Results: {summary.tally(report.own_results(runs))}.", _evidence(runs)]
    if compared := summary.comparison(runs):
        parts += ["## Case by case", _table(compared)]
    rows = [
        [str(number), run["started"], _pairs(run["machine"]), _pairs(run["versions"])]
        for number, run in enumerate(runs, 1)
    ]
    parts += ["## Runs", _table(summary.Table(["run", "started", "machine", "versions"], rows, []))]
    return "\n\n".join(parts) + "\n"


def split_page(page: str) -> tuple[str, str]:
    """What comes before the table and what comes after, with the markers."""
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs the line {START}, and after it the line {END}")
    return before + START, END + after


def embed(page: str, runs: list[Run]) -> str:
    before, after = split_page(page)
    return f"{before}\n\n{_evidence(runs)}\n\n{after}"


def _evidence(runs: list[Run]) -> str:
    return f"{LEGEND}\n\n{_table(summary.evidence(runs))}"


def _table(table: summary.Table) -> str:
    head, *body = ("| " + " | ".join(map(_text, row)) + " |" for row in (table.columns, *table.rows))
    notes = [f"{number}. {_text(note)}" for number, note in enumerate(table.notes, 1)]
    return "\n".join([head, "|---" * len(table.columns) + "|", *body, *([""] if notes else []), *notes])


def _pairs(values: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", " ".join(summary.printable(text).split()))
