"""`portakern cache`."""

import contextlib
import runpy
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from portakern import cache, inspection, warming
from portakern.cli import common
from portakern.drivers.dry import DryDevice

ScriptArgument = Annotated[
    Path | None,
    typer.Argument(
        exists=True, dir_okay=False, show_default=False,
        help="A Python file whose calls on CPU tensors say what to build. By default, each op's usual calls.",
    ),
]  # fmt: skip
TargetsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--target", help="A GPU that need not be here, such as sm_90a; may be repeated. By default, the best device."
    ),
]
MultiprocessorsOption = Annotated[
    int, typer.Option(min=1, help="How many a --target has, which decides how work is split.")
]

app = typer.Typer(help="Look at, empty or fill the folder of compiled kernels.", no_args_is_help=True)


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


@app.command()
@common.reporting_errors
def info(as_json: common.JsonOption = False) -> None:
    """Show the folder, what it holds, and its limit."""
    used, limit = cache.usage(), cache.limit_bytes()
    if as_json:
        common.print_json({"folder": str(cache.folder()), **vars(used), "limit_bytes": limit})
    else:
        print(f"{cache.folder()}: {used.entries} entries, {_mib(used.bytes)} of at most {_mib(limit)}")


@app.command()
@common.reporting_errors
def clear(as_json: common.JsonOption = False) -> None:
    """Remove the compiled kernels, and nothing else that is in the folder."""
    removed = cache.clear()
    if as_json:
        common.print_json({"folder": str(cache.folder()), "removed": vars(removed)})
    else:
        print(f"{cache.folder()}: removed {removed.entries} entries, {_mib(removed.bytes)}")


@app.command()
@common.reporting_errors
def warm(
    script: ScriptArgument = None,
    names: TargetsOption = None,
    ops: common.OpsOption = None,
    multiprocessors: MultiprocessorsOption = 128,
    as_json: common.JsonOption = False,
) -> None:
    """Compile kernels now, so that later processes need not. Nothing is launched."""
    try:
        if script and ops:
            raise ValueError("a script makes its own calls, so it takes no --op")
        absent = dict.fromkeys(map(inspection.gpu_target, names or ()))
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    cache.require_writable()
    devices = [warming.like_absent(target, multiprocessors) for target in absent]
    devices = devices or [warming.like_present(common.best_device())]
    builds = [_warm(device, script, common.chosen_ops(ops)) for device in devices]

    if lost := len({image for device in devices for image in device.images} - cache.images()):
        advice = "raise PORTAKERN_CACHE_MIB, or make room on the disk"
        common.fail(f"{cache.folder()} did not keep {lost} of the kernels: {advice}.", common.CHECK_FAILED, as_json)
    if as_json:
        common.print_json({"folder": str(cache.folder()), "targets": builds})
    else:
        common.print_table(f"Kernels in {cache.folder()}", list(builds[0]), ([*build.values()] for build in builds))


def _warm(device: DryDevice, script: Path | None, ops: list[str]) -> dict[str, Any]:
    start = time.perf_counter()
    with warming.rehearsing(device):
        if script:
            _run(script)
        else:
            for op in ops:
                warming.make_usual_calls(op)
    return {
        "target": device.target.name,
        "compiler": device.compiler().identity,
        "kernels": len(device.images),
        "seconds": round(time.perf_counter() - start, 1),
    }


def _run(script: Path) -> None:
    """As Python would, but what it prints must not spoil the report."""
    before = sys.argv, sys.path
    sys.argv, sys.path = [str(script)], [str(script.resolve().parent), *sys.path]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    finally:
        sys.argv, sys.path = before
