"""Benchmark results as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from portakern.bench.measure import Result
from portakern.errors import ToolchainError


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ToolchainError("A plot needs matplotlib: install portakern with its `plot` extra.") from None
    return Figure(layout="constrained")


def save(figure: Any, results: Sequence[Result], title: str, path: Path) -> None:
    """One panel for each table, with a bar for each row and peer."""
    tables = list(dict.fromkeys(result.table for result in results))
    heights = [1.5 + sum(result.table == table for result in results) for table in tables]
    figure.set_size_inches(9, 0.45 * sum(heights) + 0.6)
    figure.suptitle(f"{title}: speed as a multiple of each peer's")
    for table, (axes,) in zip(tables, figure.subplots(len(tables), squeeze=False, height_ratios=heights), strict=True):
        rows = [result for result in results if result.table == table]
        peers = list(dict.fromkeys(peer for row in rows for peer in row.speedups))
        for n, peer in enumerate(peers):
            timed = {place: row.speedups[peer] for place, row in enumerate(rows) if peer in row.speedups}
            places = [place + 0.8 * ((n + 0.5) / len(peers) - 0.5) for place in timed]
            axes.bar_label(
                axes.barh(places, list(timed.values()), 0.8 / len(peers), label=peer), fmt="%.2f", fontsize=7
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [row.shape for row in rows])
        axes.invert_yaxis()
        axes.set_title(table, loc="left")
        if peers:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=120)
