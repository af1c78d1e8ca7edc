"""Seeded random shapes like those of real models, to find cliffs between the fixed rows."""

from __future__ import annotations

import random
from collections.abc import Iterable

from portakern.ops import FAMILIES
from portakern.tools.bench.measure import Result, Row

CLIFF = 0.8  # of the best peer's speed

_LIMITS = ("copy",)  # what no peer reaches either


def rows(op: str, count: int) -> list[Row]:
    """A longer sweep begins with the shorter one's rows."""
    chance = random.Random(f"{op} 0")
    (random_row,) = FAMILIES[op].gathered(FAMILIES[op].bench, "random_row")
    return [random_row(chance) for _ in range(count)]


def against_best_peers(results: Iterable[Result]) -> list[tuple[float, str, Result]]:
    """The ratio, the best peer and the row, with the worst first."""
    ratios = ((row, [(x, peer) for peer, x in row.speedups.items() if peer not in _LIMITS]) for row in results)
    return sorted(((*min(peers), row) for row, peers in ratios if peers), key=lambda entry: entry[0])


def cliffs(results: Iterable[Result]) -> list[tuple[float, str, Result]]:
    return [entry for entry in against_best_peers(results) if entry[0] < CLIFF]
