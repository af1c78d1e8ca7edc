"""Tiles that `portakern bench --tune` found faster than the rule's, on this user's GPU.

A winner replaces the rule's choice wherever the rule makes that choice, so it is tied to no shape.
"""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from portakern import files, settings
from portakern.targets import Target

FORMAT_VERSION = 1

_Tiles = TypeVar("_Tiles")


@dataclass(eq=False)
class Trial:
    """Makes one kind of kernel take its candidate with that number, and learns what the candidates are."""

    kind: str
    number: int = 0  # 0 is the rule's own choice
    decision: str = ""
    candidates: list[Any] = field(default_factory=list)


def path() -> Path:
    named = os.environ.get("PORTAKERN_TILES")
    return Path(named).expanduser() if named else platformdirs.user_config_path("portakern") / "tiles.json"


def choose(kind: str, target: Target, case: str, ruled: _Tiles, others: Callable[[], Iterable[_Tiles]]) -> _Tiles:
    """`case` holds whatever else decides which tiles are good. Only one of `others` can replace `ruled`."""
    decision = f"{target.name} {target.matrix} {target.copy} {target.shared_limit}, {kind} {case}: {described(ruled)}"
    trial = settings.current().settings.trial
    if trial is not None and trial.kind == kind:
        trial.decision, trial.candidates = decision, list(dict.fromkeys([ruled, *others()]))
        return trial.candidates[trial.number]
    winner = _winners(path()).get(decision)
    return ruled if winner is None else next((tiles for tiles in others() if described(tiles) == winner), ruled)


def described(tiles: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in vars(tiles).items())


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
