"""Tiles that `portakern bench --tune` found faster than the rule's, on this user's GPU.

A winner replaces the rule's choice wherever the rule makes that choice, so it is tied to no shape.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from portakern.runtime import files, settings
from portakern.runtime.targets import Target

FORMAT_VERSION = 1

_Tiles = TypeVar("_Tiles")


def path() -> Path:
    named = os.environ.get("PORTAKERN_TILES")
    return Path(named).expanduser() if named else platformdirs.user_config_path("portakern") / "tiles.json"


def explain(text: Callable[[], str]) -> None:
    """Prints a choice and its reason, if PORTAKERN_EXPLAIN asks for that."""
    if settings.is_switched_on("PORTAKERN_EXPLAIN"):
        print(f"portakern: {text()}", file=sys.stderr)


def choose(kind: str, target: Target, case: str, ruled: _Tiles, others: Callable[[], Iterable[_Tiles]]) -> _Tiles:
    """`case` holds whatever else decides which tiles are good. Only one of `others` can replace `ruled`."""
    decision = f"{target.name} {target.matrix} {target.copy} {target.shared_limit}, {kind} {case}: {described(ruled)}"
    search = settings.current().settings.search
    if search is not None and search.kind == kind:
        search.decision, search.candidates = decision, list(dict.fromkeys([ruled, *others()]))
        return search.candidates[search.number]
    winner = _winners(path()).get(decision)
    chosen = ruled if winner is None else next((tiles for tiles in others() if described(tiles) == winner), ruled)
    if chosen != ruled:
        explain(lambda: f"{kind}: {winner} instead, which {path()} names")
    return chosen


def described(tiles: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in vars(tiles).items() if value is not None)


def read(file: Path) -> dict[str, str]:
    """Raises ValueError if the file is there and cannot be used."""
    try:
        stored = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read ({error}): mend or delete it") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("winners"), dict):
        raise ValueError(f"{file} is not a file of tuned tiles: move it, or name another in PORTAKERN_TILES")
    if stored.get("format") != FORMAT_VERSION:
        raise ValueError(f"{file} has format {stored.get('format')!r}, not {FORMAT_VERSION}: upgrade portakern")
    return stored["winners"]


def remember(winners: Mapping[str, str | None]) -> None:
    """Keeps the file's other decisions. None gives a decision back to the rule."""
    file = path().resolve()
    merged = {decision: tiles for decision, tiles in {**read(file), **winners}.items() if tiles is not None}
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write(file, json.dumps({"format": FORMAT_VERSION, "winners": merged}, indent=2) + "\n")
    _winners.cache_clear()


@functools.cache
def _winners(file: Path) -> dict[str, str]:
    try:
        return read(file)
    except ValueError as error:
        warnings.warn(f"{error}. Until then, portakern chooses tiles by its rule.", stacklevel=1)
        return {}
