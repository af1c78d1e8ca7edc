"""`portakern bench`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from portakern import bench, dispatch
from portakern.bench import measure, plot
from portakern.cli import common

PlotOption = Annotated[
    Path | None, typer.Option("--plot", dir_okay=False, help="Also draw to this .png, .svg or .pdf.")
]
ModelsOption = Annotated[
    bool, typer.Option("--models", help="Only whole models, and any --op: GPT-2's training step and Llama's prefill.")
]


def chosen_rows(ops: list[common.Op] | None, models: bool) -> list[measure.Row]:
    """All of them, if none is chosen."""
    names = [*(common.chosen_ops(ops) if ops else ()), *(["models"] if models else ())]
    return [row for name in names or bench.ROWS for row in bench.ROWS[name]]


def print_results(results: list[measure.Result]) -> None:
    means = measure.mean_speedups(results)
    for table in dict.fromkeys(result.table for result in results):
        rows, peers = [result for result in results if result.table == table], list(means.get(table, {}))
        cells = [[row.shape, *_figures(row, peers)] for row in rows]
        if len(rows) > 1 and peers:
            cells.append(["geometric mean", "", "", *(f"{means[table][peer]:.2f}x" for peer in peers)])
        common.print_table(table, ("shape", "us", "rate", *(f"against {peer}" for peer in peers)), cells)
        for peer, why in {peer: why for row in rows for peer, why in row.skipped_peers.items()}.items():
            print(f"  {peer} skipped: {why}\n")


def _figures(row: measure.Result, peers: list[str]) -> list[str]:
    if row.wrong:
        return [f"WRONG: {row.wrong}"]
    if row.skipped:
        return [f"skipped: {row.skipped}"]
    against = (
        f"{row.speedups[p]:.2f}x ({row.peer_microseconds[p]:.1f} us)" if p in row.speedups else "skipped" for p in peers
    )
    return [f"{row.microseconds:.1f}", row.rate, *against]


def command(
    ops: common.OpsOption = None,
    models: ModelsOption = False,
    plot_file: PlotOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time the ops and whole models beside the peers that are installed. Above 1x, portakern is the faster."""
    if plot_file and (plot_file.suffix.lower() not in (".png", ".svg", ".pdf") or not plot_file.parent.is_dir()):
        raise typer.BadParameter("must be a .png, .svg or .pdf file in a folder that exists", param_hint="--plot")
    device = common.best_device()
    if device.type == "cpu":
        common.fail("bench needs a GPU, and torch sees none; `portakern probe` says why.", common.CHECK_FAILED, as_json)
    site, figure = dispatch.site_of(device), plot_file and plot.new_figure()
    rows = chosen_rows(ops, models)
    results = [
        measure.measure(row, device) for row in track(rows, "timing", console=Console(stderr=True), transient=True)
    ]

    if as_json:
        machine = {"device": site.device.name, "target": dataclasses.asdict(site.target), "torch": torch.__version__}
        common.print_json({**machine, "rows": [vars(row) for row in results], "means": measure.mean_speedups(results)})
    else:
        print(f"{site.device.name}, {site.target.matrix} products, torch {torch.__version__}\n")
        print_results(results)
    if plot_file:
        plot.save(figure, results, site.device.name, plot_file)
    if any(result.wrong for result in results):
        raise typer.Exit(common.CHECK_FAILED)
