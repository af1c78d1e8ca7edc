"""ci/figures.py, on a copy of the manual and made-up reports."""

import importlib.util
import json
import re
import sys

import pytest
from paths import ROOT

from portakern.tools import bench

PAGE = """We are [9.99{x}](page.md "softmax, beside torch") as fast.

<!-- times: softmax -->

| old |

The end.
""".format(x="\N{MULTIPLICATION SIGN}")
SHAPES = [row.shape for row in bench.ROWS["softmax"] if row.table == "softmax"]


@pytest.fixture
def figures(tmp_path):
    spec = importlib.util.spec_from_file_location("figures", ROOT / "ci" / "figures.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.DOCS = tmp_path / "docs"
    module.DOCS.mkdir()
    (tmp_path / "README.md").touch()
    (module.DOCS / "page.md").write_text(PAGE)
    return module


@pytest.fixture
def rewritten(figures, tmp_path, monkeypatch):
    def run(*reports):
        paths = [tmp_path / f"{number}.json" for number in range(len(reports))]
        for path, content in zip(paths, reports, strict=True):
            path.write_text(json.dumps(content))
        monkeypatch.setattr(sys, "argv", ["figures.py", *map(str, paths)])
        figures.main()
        return (figures.DOCS / "page.md").read_text()

    return run


def report(shapes, speedup=1.0, gpu="A", **fields):
    row = {"table": "softmax", "microseconds": 1234.56, "speedups": {"torch": speedup}, **fields}
    return {"device": {"name": gpu}, "rows": [{**row, "shape": shape} for shape in shapes]}


def test_a_table_and_a_link_get_the_latest_rows_and_their_geometric_mean(rewritten):
    lines = rewritten(report(SHAPES), report(SHAPES[:1], 2.0 ** len(SHAPES))).splitlines()
    assert lines[0] == PAGE.splitlines()[0].replace("9.99", "2.00")
    assert lines[-4:] == [f"| {SHAPES[-1]} | 1,234.6 | 1.00 |", "| mean |  | **2.00** |", "", "The end."]
    assert "| old |" not in lines


def test_a_table_stays_if_one_of_its_rows_was_not_timed(rewritten):
    assert rewritten(report(SHAPES[1:])) == PAGE


def test_wrong_results_and_a_mixture_of_gpus_are_refused(rewritten):
    with pytest.raises(SystemExit, match="was wrong: by far"):
        rewritten(report(SHAPES, wrong="by far"))
    with pytest.raises(SystemExit, match="different GPUs: A, B"):
        rewritten(report(SHAPES), report(SHAPES, gpu="B"))


def test_the_manual_names_only_tables_that_a_run_would_renew(figures):
    tables = {row.table for rows in bench.ROWS.values() for row in rows}
    text = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    marks = figures.MARKED.findall(text)
    named = {name for _, kind, names, _ in marks if kind in ("times", "ratios") for name in names.split("; ")}
    linked = [name for _, name, _ in figures.LINKED.findall(text)] + [name for name, _ in figures.HEADLINES]
    assert set() < named | {name.partition(": ")[0] for name in linked} <= tables
    printed = re.findall(r"^printed (\w+)$", (ROOT / "ci" / "evidence.sh").read_text(), re.M)
    assert {names for _, kind, names, _ in marks if kind == "printed"} == set(printed)
