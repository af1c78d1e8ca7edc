"""`portakern compile`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from portakern import inspection
from portakern.runtime import settings
from portakern.runtime.targets import Target
from portakern.tools.cli import common

_COLUMNS = ("op", "kernel", "registers", "spills", "scratch", "shared", "matrix instructions", "async copies")
_OCCUPANCY_COLUMNS = ("op", "kernel", "waves on a SIMD", "blocks", "by registers", "by shared memory")

TargetsOption = Annotated[
    list[str], typer.Option("--target", help="An architecture such as sm_90a or gfx942; may be repeated.")
]
LoweringOption = Annotated[str | None, typer.Option(help="As in pk.config. By default, PORTAKERN_LOWERING's.")]
OutOption = Annotated[Path | None, typer.Option(file_okay=False, help="A folder to save the binaries in.")]


def _build(target: Target, ops: list[str], out: Path | None) -> dict[str, Any]:
    reports = {op: inspection.inspect_op(op, target) for op in ops}
    kernels = []
    for op, report in reports.items():
        for label, kernel in report.kernels.items():
            file = None
            if out is not None:
                file = out / (re.sub(r"\W+", "-", f"{op} {label} {target.name} {target.matrix}") + kernel.suffix)
                file.write_bytes(kernel.image)
            kernels.append({"op": op, "kernel": label, **kernel.as_json(), "file": file and str(file)})
    return {
        "target": target.name,
        "lowering": target.matrix,
        "compiler": reports[ops[0]].compiler,
        "shared_limit": target.shared_limit,
        "kernels": kernels,
        "problems": [f"{op} {problem}" for op, report in reports.items() for problem in report.problems],
    }


def _counts(instructions: dict[str, int] | None) -> str:
    if instructions is None:
        return "unchecked"
    return ", ".join(f"{count} {name}" for name, count in instructions.items()) or "none"


def _cells(kernel: dict[str, Any]) -> list[object]:
    spills = f"{kernel['spilled_bytes']} B" + (
        f" ({kernel['scalar_spills']} scalar)" if kernel["scalar_spills"] else ""
    )
    return [
        *(kernel["op"], kernel["kernel"], kernel["registers"], spills),
        *(f"{kernel['scratch_bytes']} B", f"{kernel['shared_bytes']} B"),
        *(_counts(kernel["matrix_instructions"]), _counts(kernel["async_copy_instructions"])),
    ]


def _occupancy_cells(found: dict[str, Any]) -> list[object]:
    by_shared = "any" if found["blocks_by_shared_memory"] is None else found["blocks_by_shared_memory"]
    return [f"{found['waves_per_simd']:g}", found["blocks"], found["blocks_by_registers"], by_shared]


def _print_loops(kernels: list[dict[str, Any]]) -> None:
    if loops := [(kernel["op"], kernel["kernel"], kernel["main_loop"]) for kernel in kernels if kernel["main_loop"]]:
        cells = ([op, label, *loop["counts"].values(), loop["modelled_rate"] or "-"] for op, label, loop in loops)
        columns = ("op", "kernel", *loops[0][2]["counts"], "modelled rate")
        common.print_table("Instructions in one turn of the main loop", columns, cells)
        print("The rate is operations a cycle in llvm-mca's model of one wave on CDNA. It is not a speed.\n")


def _print(build: dict[str, Any]) -> None:
    title = f"{build['target']}, {build['lowering']} products, built by {build['compiler']}"
    common.print_table(title, _COLUMNS, map(_cells, build["kernels"]))
    cells = ([k["op"], k["kernel"], *_occupancy_cells(k["occupancy"])] for k in build["kernels"] if k["occupancy"])
    common.print_table("Occupancy of a multiprocessor", _OCCUPANCY_COLUMNS, cells)
    _print_loops(build["kernels"])
    for kernel in build["kernels"]:
        if kernel["file"]:
            print(f"saved {kernel['file']}")
    for problem in build["problems"]:
        print(f"FAILED on {build['target']}: {problem}")


def command(
    names: TargetsOption,
    ops: common.OpsOption = None,
    out: OutOption = None,
    lowering: LoweringOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Build the ops for a GPU that need not be present, and check their resources, occupancy and instructions."""
    try:
        with settings.config(lowering=lowering):
            chosen = [inspection.gpu_target(name).restricted(settings.current().settings.lowering) for name in names]
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    builds = []
    for target in dict.fromkeys(chosen):
        builds.append(_build(target, common.chosen_ops(ops), out))
        if not as_json:
            _print(builds[-1])
    passed = not any(build["problems"] for build in builds)
    if as_json:
        common.print_json({"passed": passed, "targets": builds})
    if not passed:
        raise typer.Exit(common.CHECK_FAILED)
