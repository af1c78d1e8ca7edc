"""`portakern matrix`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from portakern.runtime import files
from portakern.tools.cli import common
from portakern.tools.matrix import junit, markdown, plan, report, runner, summary
from portakern.tools.matrix.report import Result, Run, Series
from portakern.tools.matrix.summary import printable

Render = Callable[[list[Run]], str | bytes]

TargetsOption = Annotated[
    list[str] | None,
    typer.Option("--target", help="An architecture such as gfx942; or gpu, opencl or host. May be repeated."),
]
OpsOption = Annotated[list[str] | None, typer.Option("--op", help=f"{', '.join(plan.all_ops())}; may be repeated.")]
FullOption = Annotated[bool, typer.Option("--full", help="Emulate every combination of options, not only pairs.")]
SimulatorOption = Annotated[Path | None, typer.Option(help="A checkout of tinygrad, to run AMD machine code on.")]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="The most processes. By default, one for each core.")]
SaveOption = Annotated[Path | None, typer.Option(help="Write the JSON report to this file.")]
JunitOption = Annotated[Path | None, typer.Option("--junit", help="Write a JUnit report to this file.")]
MarkdownOption = Annotated[Path | None, typer.Option("--markdown", help="Write a Markdown report to this file.")]
PageOption = Annotated[Path | None, typer.Option(help="Put the table between the markers in this Markdown page.")]
MergeOption = Annotated[bool, typer.Option("--merge", help="Run nothing, and report on the saved REPORTS together.")]
ReportsArgument = Annotated[list[Path] | None, typer.Argument(help="JSON reports, for --merge.", show_default=False)]


def _checked_outputs(wanted: list[tuple[Path | None, Render]], inputs: list[Path]) -> dict[Path, Render]:
    outputs: dict[Path, Render] = {}
    for given, render in wanted:
        if given is None:
            continue
        path = given.expanduser()
        files.require_writable(path)
        # A merged JSON report holds all of its inputs, so it alone may take the place of one.
        taken = [*outputs, *(() if render is report.dumps else inputs)]
        if path.resolve() in [other.resolve() for other in taken]:
            raise ValueError(f"{path} is named twice, and one report would overwrite the other")
        outputs[path] = render
    return outputs


def _embedding_in(page: Path) -> Render:
    try:
        markdown.split_page(page.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot put the table in {page}: {getattr(error, 'strerror', error)}") from None
    return lambda runs: markdown.embed(page.read_bytes(), runs)


def _run_with_progress(chosen: plan.Plan, most_workers: int | None) -> Run:
    """A bar on a terminal, and everywhere a line for each failure and for each op that is finished."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    total = runner.step_count(chosen)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("starting", total=total)

        def listener(series: Series, results: list[Result], whole_op: list[Result]) -> None:
            name = printable(f"{summary.row_name(series)} {series['level']} {results[0]['op']}")
            progress.update(task, advance=1, description=name)
            for failure in (result for result in results if result["status"] == "failed"):
                console.print(f"FAILED {name}/{failure['case']}: {printable(summary.first_line(failure['message']))}")
            if whole_op:
                console.print(f"[{progress.tasks[0].completed:.0f}/{total}] {name}: {summary.tally(whole_op)}")

        return runner.run(chosen, listener, most_workers)


def _print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    cells = ([printable(cell) for cell in row] for row in rows)
    common.print_table(title, [escape(printable(column)) for column in columns], cells)


def _print(runs: list[Run]) -> None:
    table = summary.evidence(runs)
    _print_table(markdown.LEGEND, table.columns, table.rows)
    for number, note in enumerate(table.notes, 1):
        print(f"[{number}] {printable(note)}")
    if compared := summary.comparison(runs):
        differing = [row for row in compared.rows if row[-1] != "yes"]
        print(f"The runs agree on {len(compared.rows) - len(differing)} of {len(compared.rows)} cases.")
        if differing:
            _print_table("Where they differ", compared.columns[:-1], [row[:-1] for row in differing])
    if not any(series["level"] == "hardware" and series["by"] for run in runs for series in run["series"]):
        print("Nothing ran on a GPU. If you have one, `portakern probe` says whether it is within reach.")
    print(f"Results: {summary.tally(report.own_results(runs))}.")


def command(
    reports: ReportsArgument = None,
    names: TargetsOption = None,
    ops: OpsOption = None,
    full: FullOption = False,
    simulator: SimulatorOption = None,
    workers: WorkersOption = None,
    save: SaveOption = None,
    junit_file: JunitOption = None,
    markdown_file: MarkdownOption = None,
    page: PageOption = None,
    merge: MergeOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Run the numerics suite on every target within reach, and show the evidence that each op has there."""
    inputs = [path.expanduser() for path in reports or []]
    try:
        if merge != bool(inputs):
            raise ValueError("saved reports go with --merge, as in: portakern matrix --merge nvidia.json amd.json")
        if merge and (names or ops or full or simulator or workers):
            raise ValueError("--merge runs nothing, so it takes no --target, --op, --full, --simulator or --workers")
        runs = report.merge(inputs)
        chosen = None if merge else plan.make(names or [], ops or [], full, simulator)
        wanted = [(save, report.dumps), (junit_file, junit.render), (markdown_file, markdown.render)]
        outputs = _checked_outputs([*wanted, *([(page, _embedding_in(page.expanduser()))] if page else [])], inputs)
    except (OSError, ValueError) as error:
        common.fail(printable(str(error)), common.WRONG_USAGE, as_json)
    if chosen is not None:
        runs = [_run_with_progress(chosen, workers)]

    problems = [printable(problem)] if (problem := report.shortfall(runs)) else []
    for path, render in outputs.items():
        try:
            files.write(path, render(runs))
        except (OSError, ValueError) as error:  # the other reports are still worth having
            problems.append(f"cannot write {path}: {error}")
    if as_json:
        common.print_json(report.document(runs))
    else:
        _print(runs)
    for problem in problems:
        print(f"portakern: {problem}", file=sys.stderr)
    if problems:
        raise typer.Exit(common.CHECK_FAILED)
