"""The Markdown report, and the table alone for a page that holds it between two markers."""

from __future__ import annotations

import codecs
import re

from portakern.tools.matrix import report, summary
from portakern.tools.matrix.report import Run

START, END = "<!-- portakern matrix: start -->", "<!-- portakern matrix: end -->"
LEGEND = "A cell gives the evidence levels reached, and then the worst error as a share of the allowed."

# An underscore inside a word is only text, and so are square brackets unless a link's second half follows.
_SPECIAL = re.compile(r"[\\`*<>&|~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")
# By byte order mark. UTF-32's comes first, as it begins with UTF-16's.
_WIDE_CODECS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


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


def split_page(page: bytes) -> tuple[bytes, bytes, str]:
    """What comes before the table and what comes after, with the markers; and the codec that spells those."""
    codec = next((codec for mark, codec in _WIDE_CODECS.items() if page.startswith(mark)), "ascii")
    start, end = START.encode(codec), END.encode(codec)
    first = page.find(start)
    if first < 0 or (last := page.find(end, first)) < 0:
        raise ValueError(f"the page needs the line {START}, and after it the line {END}")
    first = page.rfind(start, 0, last)  # the page's prose may name the marker earlier
    return page[: first + len(start)], page[last:], codec


def embed(page: bytes, runs: list[Run]) -> bytes:
    """The rest is never decoded, so it keeps its bytes. The table is ASCII, which fits any page's encoding."""
    before, after, codec = split_page(page)
    table = f"\n\n{_evidence(runs)}\n\n".encode("ascii", "xmlcharrefreplace").decode()
    ends = (end for end in ("\r\n", "\r") if page.startswith(end.encode(codec), len(before)))
    return before + table.replace("\n", next(ends, "\n")).encode(codec) + after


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
