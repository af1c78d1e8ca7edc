"""`portakern cache`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from portakern import inspection
from portakern.runtime import cache, recording, records
from portakern.runtime.drivers.dry import DryDevice
from portakern.tools import warming
from portakern.tools.cli import common

_STDERR = 2

FilesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        exists=True, dir_okay=False, show_default=False,
        help="Records that PORTAKERN_RECORD made, or .py scripts to run and record. By default, each op's usual calls.",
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
    files: FilesArgument = None,
    names: TargetsOption = None,
    ops: common.OpsOption = None,
    multiprocessors: MultiprocessorsOption = 128,
    as_json: common.JsonOption = False,
) -> None:
    """Compile kernels now, so that later processes need not."""
    try:
        if files and ops:
            raise ValueError("a record or a script has its own calls, so it takes no --op")
        absent = dict.fromkeys(map(inspection.gpu_target, names or ()))
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    cache.require_writable()
    devices = [warming.like_absent(target, multiprocessors) for target in absent]
    devices = devices or [warming.like_present(common.best_device())]
    calls = {place: call for file in files or () for place, call in _calls_in(file, as_json).items()}
    builds = [_warm(device, calls, [] if files else common.chosen_ops(ops), as_json) for device in devices]

    if lost := len({image for device in devices for image in device.images} - cache.images()):
        advice = "raise PORTAKERN_CACHE_MIB, or make room on the disk"
        common.fail(f"{cache.folder()} did not keep {lost} of the kernels: {advice}.", common.CHECK_FAILED, as_json)
    if as_json:
        common.print_json({"folder": str(cache.folder()), "targets": builds})
    else:
        common.print_table(f"Kernels in {cache.folder()}", list(builds[0]), ([*build.values()] for build in builds))


def _calls_in(file: Path, as_json: bool) -> dict[str, records.Call]:
    try:
        calls = _calls_of_script(file, as_json) if file.suffix == ".py" else records.read(file)
    except ValueError as error:
        common.fail(f"{error}. If it is a script, end its name with .py.", common.WRONG_USAGE, as_json)
    if not calls:
        common.fail(f"{file} has no calls of portakern's ops or kernels.", common.CHECK_FAILED, as_json)
    return calls


def _calls_of_script(script: Path, as_json: bool) -> dict[str, records.Call]:
    """It really runs. What it prints must not spoil the report."""
    print(f"Running {script}. Its calls on CPU tensors are slow; those on meta tensors are not.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "calls.jsonl"
        record.touch()
        environment = {**os.environ, recording.VARIABLE: str(record)}
        if status := subprocess.run([sys.executable, "--", script], env=environment, stdout=_STDERR).returncode:
            common.fail(f"{script} ended with status {status}.", common.CHECK_FAILED, as_json)
        return {f"call {n} of {script}": call for n, call in enumerate(records.read(record).values(), 1)}


def _warm(device: DryDevice, calls: dict[str, records.Call], ops: list[str], as_json: bool) -> dict[str, Any]:
    start = time.perf_counter()
    for op in ops:
        warming.make_usual_calls(device, op)
    for place, call in calls.items():
        try:
            warming.replay(device, call)
        except (RuntimeError, ValueError, TypeError, OverflowError, OSError) as error:
            message = f"{call.name}, {place}, cannot be built for {device.target.name}: {error}"
            common.fail(message, common.CHECK_FAILED, as_json)
    return {
        "target": device.target.name,
        "compiler": device.compiler().identity,
        "kernels": len(device.images),
        "seconds": round(time.perf_counter() - start, 1),
    }
