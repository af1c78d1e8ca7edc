"""`portakern probe`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import torch
import typer

from portakern.runtime.targets import KIB
from portakern.tools import capabilities, verification
from portakern.tools.capabilities import Capabilities
from portakern.tools.cli import common

_COPIES = {
    "tma": "asynchronous (TMA and cp.async)",
    "cp_async": "asynchronous (cp.async)",
    "lds_direct": "asynchronous (loads straight to LDS)",
    "plain": "plain",
}

TargetsOption = Annotated[
    list[str] | None, typer.Option("--target", help="Describe this architecture instead; may be repeated.")
]
VerifyOption = Annotated[
    bool, typer.Option("--verify", help="Launch a tiny kernel for each capability; emulated with --target.")
]


def _facts(device: Capabilities, checks: list[verification.Check]) -> Iterator[tuple[str, object]]:
    yield "architecture", f"{device.arch} ({device.vendor})"
    yield "wave size", device.wave_size
    yield "lowering", device.lowering
    yield "matrix instructions", ", ".join(device.matrix_instructions) or "none: plain arithmetic"
    if device.matrix_types:
        yield "matrix types", ", ".join(device.matrix_types)
    yield "copies", _COPIES[device.copy]
    yield "shared memory", f"{device.shared_limit / KIB:g} KiB a block"
    if device.memory_bytes is not None:
        memory, cache = device.memory_bytes / KIB**3, (device.cache_bytes or 0) / KIB**2
        yield "memory", f"{memory:.1f} GiB, with {cache:g} MiB of cache"
    if device.multiprocessors is not None:
        yield "multiprocessors", device.multiprocessors
    yield "compiler", device.compiler or "none"
    if device.driver is not None:
        yield "driver", device.driver
        yield "self-test", device.self_test
    for note in device.notes:
        yield "note", note
    for check in checks:
        status = "FAILED" if check.status == "failed" else check.status
        place = ", emulated" if check.ran_on == "emulated" else ""
        yield "verify", f"{check.capability}: {status}{place}. {check.message}".rstrip(". ")


def _print_section(title: str, facts: list[tuple[str, object]]) -> None:
    if facts:
        print(title, *(f"  {label:<19}  {value}" for label, value in facts), "", sep="\n")


def command(names: TargetsOption = None, verify: VerifyOption = False, as_json: common.JsonOption = False) -> None:
    """Show the devices within reach, the lowering that each gets, and why any back end is missing."""
    try:
        described = [capabilities.describe(name) for name in names or ()]
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    found = capabilities.Survey(described, {}) if described else capabilities.survey()
    compilers = {} if described else capabilities.compiler_identities()
    checked = [(device, verification.verify(device) if verify else []) for device in found.devices]
    if as_json:
        devices = [{**asdict(device), "checks": list(map(asdict, checks))} for device, checks in checked]
        context = {"compilers": compilers, "environment": capabilities.environment(), "torch": torch.__version__}
        common.print_json({"devices": devices, "missing": found.missing, **context})
    else:
        for device, checks in checked:
            _print_section(f"{device.device or 'described'}: {device.name}", list(_facts(device, checks)))
        _print_section("Compilers", [(name, identity or "not found") for name, identity in compilers.items()])
        _print_section("Missing", list(found.missing.items()))
        _print_section("Environment", [("torch", torch.__version__), *capabilities.environment().items()])
    statuses = {check.status for _, checks in checked for check in checks}
    if "failed" in statuses or (verify and "passed" not in statuses):
        raise typer.Exit(common.CHECK_FAILED)
