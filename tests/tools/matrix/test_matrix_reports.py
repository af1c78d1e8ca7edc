"""Saved reports: reading them, merging them, and the formats made from them."""

import json
import os
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from paths import DATA, ROOT
from test_matrix import invoke

from portakern.runtime import files
from portakern.tools.matrix import junit, markdown, report, summary

# Made-up results in the first format. Never edit it: every release must read it.
VERSION_1 = DATA / "matrix-report-v1.json"
HOSTILE = "a|b <img src=x> *c* _d_ `e` [f](g) ![h](i) &amp; \\| ~~j~~ ]]> \x1b[31m\x00\ud800 é"


def saved():
    return json.loads(VERSION_1.read_text(encoding="utf-8"))


def amd_run(**changes):
    """The same cases on another GPU, with changes to the last one."""
    (run,) = saved()["runs"]
    run["machine"]["name"] = "other"
    del run["series"][0]
    run["series"][0]["target"] = "gfx942"
    run["series"][0]["results"][-1].update(changes)
    return run


def save(path, *runs):
    path.write_text(report.dumps(list(runs)), encoding="utf-8")
    return path


def cell(*runs):
    return summary.evidence(list(runs)).rows[-1][1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_opens(tmp_path, encoding):
    path = tmp_path / "r.json"
    path.write_text(VERSION_1.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert summary.evidence(report.load(path)).rows == [["sm_90a", "compiled, hardware; 0.25", "NVRTC 13.0; Some GPU"]]


def test_a_merge_compares_case_by_case_and_loses_nothing(tmp_path):
    run = amd_run(status="failed", worst=7.0, message="too far", added_later=[1])
    run["series"][0]["results"].append({**run["series"][0]["results"][0], "case": "new"})
    other, merged, page = save(tmp_path / "amd.json", run), tmp_path / "all.json", tmp_path / "all.md"
    done = invoke("--merge", VERSION_1, other, "--save", merged, "--markdown", page)
    assert done.exit_code == 1
    assert "agree on 1 of 3 cases" in done.stdout
    assert report.load(merged) == [*saved()["runs"], run]
    for row in ("scaled | passed 0.25 | passed 0.25 | yes", "views | passed 0.00 | failed 7.00 | NO", "new | not run"):
        assert f"| int8/{row} |" in page.read_text()
    invoke("--merge", merged, other, VERSION_1, "--save", merged)
    assert report.load(merged) == [*saved()["runs"], run]


def test_a_merge_does_not_overwrite_its_input_with_another_format(tmp_path):
    path = save(tmp_path / "amd.json", amd_run())
    assert invoke("--merge", path, "--markdown", path).exit_code == 2
    assert report.load(path) == [amd_run()]


def test_only_a_pass_is_a_pass():
    lacking = amd_run(status="unsupported", message="the simulator lacks ds_swizzle_b32", departures=["rebuilt"])
    assert cell(lacking) == "partly hardware (1 of 2; lacks ds_swizzle_b32) [1] [2]; 0.25"
    assert "not quite what ships: rebuilt" in summary.evidence([lacking]).notes[1]
    assert cell(amd_run(status="skipped")).startswith("partly hardware (1 of 2)")
    assert cell(amd_run(status="skipped"), amd_run()) == "hardware; 0.25"
    assert cell(amd_run(), amd_run(status="failed")).startswith("FAILED hardware (1 of 2)")


def test_a_run_that_was_cut_short_or_did_nothing_fails_the_merge():
    idle, cut_short = amd_run(status="skipped"), {**amd_run(), "complete": False}
    del idle["series"][0]["results"][0]
    for run, cause in ((idle, "nothing ran on other"), (cut_short, "a run was interrupted")):
        runs = [*saved()["runs"], run]
        assert report.document(runs)["passed"] is False
        assert ElementTree.fromstring(junit.render(runs)).find(".//failure").get("message") == cause


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "format version 2, and this release reads 1: upgrade portakern"),
        ('"version": 1', '"version": "1"', "version must be 1"),
        ("portakern-matrix", "bench", "is not a report of"),
        ("\n ]\n}", "", "is not a JSON report, or is damaged"),
        ("0.25", "NaN", "NaN is not a finite number"),
        ("0.25", "1e999", "1e999 is not a finite number"),
        ("0.25", '"small"', r"runs\[0\].series\[1\].results\[0\].worst must be a number, got 'small'"),
        ('"status": "passed"', '"status": "ok"', "status must be passed or failed or"),
        ('"level": "compiled",', "", r"series\[0\] has no 'level'"),
        ('"made-up"', "null", r"machine\['name'\] must be text"),
    ],
)
def test_a_bad_report_is_refused_with_the_cause(tmp_path, old, new, cause):
    path = tmp_path / "r.json"
    path.write_text(VERSION_1.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(report.ReportError, match=cause):
        report.load(path)


def test_text_stays_text(tmp_path):
    run = amd_run(status="failed", case=HOSTILE, message=f"{HOSTILE}\n# second line")
    run["series"][0].update(by=HOSTILE, target=HOSTILE)
    xml, page = tmp_path / "r.xml", tmp_path / "r.md"
    done = invoke("--merge", VERSION_1, save(tmp_path / "r.json", run), "--junit", xml, "--markdown", page)
    spelled = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00").replace("\ud800", "\\ud800")
    assert "\x1b" not in done.stdout
    assert spelled in done.stdout

    root = ElementTree.parse(xml).getroot()
    assert (root.get("tests"), root.get("failures")) == ("5", "1")
    assert root.find(".//failure").text == f"{spelled}\n# second line"

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page.read_text(encoding="utf-8"))
    holding = [token.children for token in tokens if token.type == "inline" and "img" in token.content]
    assert len(holding) == 5
    for children in holding:
        assert [child.type for child in children] == ["text"]
        assert spelled in children[0].content


def test_a_page_keeps_all_but_its_table(tmp_path):
    page = tmp_path / "targets.md"
    page.write_text(f"before\n{markdown.START}\nstale\n{markdown.END}\nafter\n")
    assert invoke("--merge", VERSION_1, "--page", page).exit_code == 0
    text = page.read_text()
    assert text.startswith(f"before\n{markdown.START}\n")
    assert text.endswith(f"NVRTC 13.0; Some GPU |\n\n{markdown.END}\nafter\n")
    assert "stale" not in text


@pytest.mark.parametrize("end", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "shift_jis", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_page_keeps_its_encoding_and_its_line_ends(tmp_path, codec, end):
    mark = "\ufeff" if codec.startswith("utf") else ""
    before = f"{mark}§ mixed\r\nends\n`{markdown.START}` opens it\r{markdown.START}{end}".encode(codec)
    after = f"{end}{markdown.END}\n°\r\n".encode(codec)
    page, (run,) = tmp_path / "page.md", report.merge([VERSION_1])
    page.write_bytes(before + "stale".encode(codec) + after)
    run["series"][0]["by"] = "a GPU™"
    assert invoke("--merge", save(tmp_path / "r.json", run), "--page", page).exit_code == 0
    data = page.read_bytes()
    assert data.startswith(before) and data.endswith(after)
    lines = data[len(before) : -len(after)].decode(codec).split(end)
    assert lines[:3] == ["", markdown.LEGEND, ""] and not set("".join(lines)) & set("\r\n")
    assert "a GPU™" in MarkdownIt().render("\n".join(lines))


def test_the_manual_has_the_markers():
    markdown.split_page((ROOT / "docs" / "targets.md").read_bytes())


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    path = tmp_path / "r.md"
    files.write(path, "old")
    with pytest.raises(UnicodeEncodeError):
        files.write(path, "new \ud800")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_pipes_are_not_replaced(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(tmp_path / "real")
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    for path in (link, pipe):
        files.write(path, "text")
    assert (tmp_path / "real").read_bytes() == os.read(reader, 9) == b"text"
    os.close(reader)
