"""The command line: one module for each command."""

from __future__ import annotations

import typer

from portakern.tools.cli import bench, cache, compile, demo, matrix, probe, quality
from portakern.tools.cli.common import reporting_errors

app = typer.Typer(
    help="GPU kernels written once for NVIDIA and AMD. Exit status: 0 fine, 1 a check failed, 2 wrong usage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(reporting_errors(demo.command))
app.command("probe")(reporting_errors(probe.command))
app.command("compile")(reporting_errors(compile.command))
app.command("matrix")(reporting_errors(matrix.command))
app.command("quality")(reporting_errors(quality.command))
app.command("bench")(reporting_errors(bench.command))
app.add_typer(cache.app, name="cache")


def main() -> None:
    app(prog_name="portakern")
