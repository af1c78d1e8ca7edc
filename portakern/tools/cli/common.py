"""What the commands share: options, output and exit statuses."""

from __future__ import annotations

import enum
import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from portakern.ops import FAMILIES
from portakern.runtime import errors, settings

CHECK_FAILED, WRONG_USAGE = 1, 2


Op: Any = enum.Enum("Op", {name: name for name in FAMILIES}, type=str)  # type: ignore[misc]

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
OpsOption = Annotated[
    list[Op] | None, typer.Option("--op", case_sensitive=False, help="Only this op; may be repeated.")
]


def chosen_ops(ops: list[Op] | None) -> list[str]:
    return [op.value for op in Op if not ops or op in ops]


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text, never markup. Output that is piped is not wrapped."""
    table = Table(*columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def fail(message: str, status: int, as_json: bool = False) -> NoReturn:
    if as_json:
        print_json({"error": message})
    print(f"portakern: {message}", file=sys.stderr)
    raise typer.Exit(status)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a failure of the environment, a toolchain, a device or a file into one sentence and an exit status."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        as_json = options.get("as_json", False)
        try:
            settings.current()
        except ValueError as error:
            fail(str(error), WRONG_USAGE, as_json)
        try:
            command(**options)
        except (errors.Error, OSError) as error:
            fail(str(error), CHECK_FAILED, as_json)

    return wrapper
