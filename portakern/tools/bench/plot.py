"""Benchmark results as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from portakern.runtime.errors import ToolchainError
from portakern.tools.bench.measure import Result

_CURVE_HEIGHT = 8  # in rows of bars


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ToolchainError("A plot needs matplotlib: install portakern with its `plot` extra.") from None
    return Figure(layout="constrained")


def save(figure: Any, results: Sequence[Result], title: str, path: Path) -> None:
    """One panel for each table: curves if its rows are named by one size, and else a bar for each row and peer."""
    tables: dict[str, list[Result]] = {}
    for result in results:
        tables.setdefault(result.table, []).append(result)
    heights = [_CURVE_HEIGHT if _is_sweep(rows) else 1.5 + len(rows) for rows in tables.values()]
    figure.set_size_inches(9, 0.45 * sum(heights) + 0.6)
    figure.suptitle(title)
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)
    for (table, rows), (axes,) in zip(tables.items(), panels, strict=True):
        peers = list(dict.fromkeys(peer for row in rows for peer in row.speedups))
        (_draw_curves if _is_sweep(rows) else _draw_bars)(axes, rows, peers)
        axes.set_title(table, loc="left")
        if peers:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=120)


def _is_sweep(rows: Sequence[Result]) -> bool:
    return all(row.shape.isdecimal() for row in rows)


def _draw_bars(axes: Any, rows: Sequence[Result], peers: Sequence[str]) -> None:
    for n, peer in enumerate(peers):
        timed = {place: row.speedups[peer] for place, row in enumerate(rows) if peer in row.speedups}
        places = [place + 0.8 * ((n + 0.5) / len(peers) - 0.5) for place in timed]
        axes.bar_label(axes.barh(places, list(timed.values()), 0.8 / len(peers), label=peer), fmt="%.2f", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.shape for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("times the peer's speed")


def _draw_curves(axes: Any, rows: Sequence[Result], peers: Sequence[str]) -> None:
    curves: dict[str, dict[int, float]] = {name: {} for name in (*peers, "portakern")}
    for row in rows:
        if row.rate:
            rate, unit = row.rate.split()
            axes.set_ylabel(unit)
            for name, speedup in (row.speedups | {"portakern": 1}).items():
                curves[name][int(row.shape)] = float(rate) / speedup
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=name)
    axes.set_xscale("log", base=2)
    axes.set_ylim(bottom=0)
