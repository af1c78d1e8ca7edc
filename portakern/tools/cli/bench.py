"""`portakern bench`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from portakern.runtime import dispatch, files, tuning
from portakern.tools import bench
from portakern.tools.bench import measure, plot, saved, sweep, tune
from portakern.tools.cli import common

PlotOption = Annotated[
    Path | None, typer.Option("--plot", dir_okay=False, help="Also draw to this .png, .svg or .pdf.")
]
SaveOption = Annotated[Path | None, typer.Option(help="Also write a JSON report that others can act on to this file.")]
ModelsOption = Annotated[
    bool, typer.Option("--models", help="Only whole models, and any --op: training, prefill and generation.")
]
SweepOption = Annotated[
    int, typer.Option("--sweep", min=0, help="Time that many seeded random shapes for each op, and list the cliffs.")
]
WithoutOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PEER", help="Leave out a peer, such as FLA or FA-4, which compile for each new shape."),
]
TuneOption = Annotated[
    bool, typer.Option("--tune", help="Time other tiles for attention and int8 instead, and remember the winners.")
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


def print_cliffs(results: list[measure.Result]) -> None:
    cells = [[row.table, row.shape, peer, f"{ratio:.2f}x"] for ratio, peer, row in sweep.cliffs(results)]
    title = f"{len(cells)} of {len(results)} shapes are under {sweep.CLIFF}x their best peer"
    common.print_table(title, ("op", "shape", "peer", "ratio"), cells)


def _figures(row: measure.Result, peers: list[str]) -> list[str]:
    if row.wrong:
        return [f"WRONG: {row.wrong}"]
    if row.skipped:
        return [f"skipped: {row.skipped}"]
    theirs = {peer: f"{time:.1f} us" for peer, time in row.peer_microseconds.items()} | row.peer_rates
    peaks = {side: f", {size / 2**30:.2f} GiB" for side, size in row.peak_bytes.items()}
    theirs = {peer: figure + peaks.get(peer, "") for peer, figure in theirs.items()}
    against = (f"{row.speedups[peer]:.2f}x ({theirs[peer]})" if peer in theirs else "skipped" for peer in peers)
    return [f"{row.microseconds:.1f}", row.rate + peaks.get("portakern", ""), *against]


def run_tuning(workloads: list[tune.Workload], device: torch.device, as_json: bool) -> None:
    """Saves after each workload, so that an interrupted run loses little."""
    outcomes = []
    try:
        tuning.remember({})  # a file that cannot be kept is found now, and not after minutes
        for workload in track(workloads, "tuning", console=Console(stderr=True), transient=True):
            for part in tune.by_choice(workload, device):
                outcomes.append(outcome := tune.tune(part, device))
                if outcome.microseconds:
                    tuning.remember({outcome.decision: outcome.winner})
    except (OSError, ValueError) as error:
        common.fail(str(error), common.CHECK_FAILED, as_json)

    if as_json:
        common.print_json({"file": str(tuning.path()), "workloads": [vars(outcome) for outcome in outcomes]})
    else:
        cells = ([o.label, str(len(o.microseconds)), o.winner or "the rule's", f"{o.gain:.2f}x"] for o in outcomes)
        common.print_table(f"Kept in {tuning.path()}", ("kernel", "tiles timed", "winner", "gain"), cells)
        for outcome in outcomes:
            for tiles, why in outcome.rejected.items():
                print(f"  {outcome.label}, {tiles}: {why}")
    if any(why.startswith("WRONG") for outcome in outcomes for why in outcome.rejected.values()):
        raise typer.Exit(common.CHECK_FAILED)


def command(
    ops: common.OpsOption = None,
    models: ModelsOption = False,
    plot_file: PlotOption = None,
    tunes: TuneOption = False,
    shapes: SweepOption = 0,
    without: WithoutOption = None,
    save: SaveOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time the ops and whole models beside the peers that are installed. Above 1x, portakern is the faster."""
    if plot_file and (plot_file.suffix.lower() not in (".png", ".svg", ".pdf") or not plot_file.parent.is_dir()):
        raise typer.BadParameter("must be a .png, .svg or .pdf file in a folder that exists", param_hint="--plot")
    workloads = [workload for op in common.chosen_ops(ops) for workload in tune.WORKLOADS.get(op, ())]
    if tunes and (models or plot_file or shapes or without or save or not workloads):
        raise typer.BadParameter("takes only --json, and an --op of attention or int8", param_hint="--tune")
    if shapes and models:
        raise typer.BadParameter("draws shapes for ops, so it takes no --models", param_hint="--sweep")
    try:
        if save is not None:
            files.require_writable(save := save.expanduser())
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    device = common.best_device()
    if device.type == "cpu":
        common.fail("bench needs a GPU, and torch sees none; `portakern probe` says why.", common.CHECK_FAILED, as_json)
    if tunes:
        return run_tuning(workloads, device, as_json)
    figure = plot_file and plot.new_figure()
    rows = [row for op in common.chosen_ops(ops) for row in sweep.rows(op, shapes)] or chosen_rows(ops, models)
    progress = track(
        [row.without(without or ()) for row in rows], "timing", console=Console(stderr=True), transient=True
    )
    results = saved.measure_into(save, progress, device) if save else saved.measure_all(progress, device)
    site = dispatch.site_of(device)

    if as_json:
        machine = {"device": site.device.name, "target": dataclasses.asdict(site.target), "torch": torch.__version__}
        cliffs = [
            {"table": r.table, "shape": r.shape, "peer": peer, "ratio": x} for x, peer, r in sweep.cliffs(results)
        ]
        report = {"rows": [vars(row) for row in results], "means": measure.mean_speedups(results)}
        common.print_json({**machine, **report, **({"cliffs": cliffs} if shapes else {})})
    else:
        print(f"{site.device.name}, {site.target.matrix} products, torch {torch.__version__}\n")
        print_results(results)
        if shapes:
            print_cliffs(results)
    if plot_file:
        plot.save(figure, results, site.device.name, plot_file)
    if any(result.wrong for result in results):
        raise typer.Exit(common.CHECK_FAILED)
