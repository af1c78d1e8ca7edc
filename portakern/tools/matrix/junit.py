"""The JUnit report: a test suite for each target and level."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from portakern.tools.matrix import report
from portakern.tools.matrix.report import Result, Run, Series
from portakern.tools.matrix.summary import first_line, printable, row_name


def render(runs: list[Run]) -> str:
    root = Element("testsuites", name="portakern matrix")
    for number, run in enumerate(runs, 1):
        for series in run["series"]:
            if not series["same_as"]:
                _add_series(root, run, series, f", run {number}" if len(runs) > 1 else "")
    problem = report.shortfall(runs)
    if problem and root.find(".//failure") is None:  # or a reader of the XML alone would see a success
        case = SubElement(SubElement(root, "testsuite", name="matrix"), "testcase", classname="matrix", name="ran")
        SubElement(case, "failure", message=printable(problem))
    for group in (*root, root):
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            group.set(name, str(len(group.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_series(root: Element, run: Run, series: Series, suffix: str) -> None:
    name = printable(f"{row_name(series)} {series['level']}{suffix}")
    group = SubElement(root, "testsuite", name=name, hostname=printable(run["machine"].get("name", "")))
    group.set("time", f"{sum(result['seconds'] for result in series['results']):.3f}")
    properties = SubElement(group, "properties")
    for key, value in {"by": series["by"], "started": run["started"], **run["versions"]}.items():
        SubElement(properties, "property", name=printable(key), value=printable(value))
    for result in series["results"]:
        _add_result(group, name, result)


def _add_result(group: Element, series_name: str, result: Result) -> None:
    classname, message = f"{series_name}.{printable(result['op'])}", printable(result["message"])
    case = SubElement(group, "testcase", classname=classname, name=printable(result["case"]))
    case.set("time", f"{result['seconds']:.3f}")
    if result["status"] == "failed":
        SubElement(case, "failure", message=first_line(message)).text = message
    elif result["status"] != "passed":
        SubElement(case, "skipped", message=f"{result['status']}: {message}")
    lines = [] if result["worst"] is None else [f"worst error: {result['worst']:.3g} of the allowed"]
    if lines := lines + result["departures"]:
        SubElement(case, "system-out").text = printable("\n".join(lines))
