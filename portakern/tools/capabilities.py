"""`pk.probe`: the devices within reach, what each can do, and why any back end is missing."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from portakern.runtime import compilers, dispatch, settings, targets
from portakern.runtime.drivers import cuda, hip, host, opencl
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.errors import Error, ToolchainError
from portakern.runtime.targets import Target

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_VARIABLES = (_OVERRIDE, "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ROCM_PATH")
_OWN_VARIABLES = ("PORTAKERN_LOWERING", "PORTAKERN_EMULATE", "PORTAKERN_OPENCL")

_INSTRUCTIONS = {"wgmma": ("wgmma", "mma.sync"), "mma": ("mma.sync",), "mfma": ("MFMA",), "wmma": ("WMMA",)}
_ALIASED = {"nvidia": "nvcuda::wmma", "amd": "rocwmma", "host": "scrambled wmma"}


@dataclass(frozen=True)
class Capabilities:
    """One device, with the lowering that it gets under the settings in force."""

    vendor: str  # nvidia, amd, opencl or host
    arch: str
    name: str
    wave_size: int
    lowering: str  # what multiplies: wgmma, mma, mfma, wmma, alias or plain
    matrix_instructions: tuple[str, ...]
    matrix_types: tuple[str, ...]
    async_copy: bool
    copy: str  # tma, cp_async, lds_direct or plain
    shared_limit: int  # bytes for one block
    compiler: str | None
    notes: tuple[str, ...]
    # These are None for a target that is only described.
    device: str | None = None  # such as cuda:0, opencl:0 or cpu
    multiprocessors: int | None = None
    memory_bytes: int | None = None
    cache_bytes: int | None = None
    # These are None but for a GPU that is present.
    driver: str | None = None
    self_test: str | None = None  # passed, not run yet or not needed; the notes tell of lowerings that failed it


@dataclass(frozen=True)
class Survey:
    devices: list[Capabilities]
    missing: dict[str, str]  # for each back end or device that cannot run kernels, why and the fix


def probe(target: str | None = None) -> list[Capabilities]:
    """The devices within reach, GPUs first. With `target`, describes that architecture, present or not."""
    return survey().devices if target is None else [describe(target)]


def survey() -> Survey:
    found = Survey([], {})
    for back_end, driver, kind in (("cuda", cuda, "cuda"), ("hip", hip, "cuda"), ("opencl", opencl, "opencl")):
        try:
            places = [f"{kind}:{index}" for index in range(driver.device_count())]
        except Error as error:
            found.missing[back_end] = str(error)
            continue
        for place in places:
            _add(found, place)
    _add(found, "cpu")
    return found


def describe(name: str) -> Capabilities:
    chosen = settings.current().settings
    target = targets.find(name).restricted(chosen.lowering, chosen.async_copy, chosen.shared_limit)
    return _capabilities(target, f"any {target.name}", lambda: compilers.offline(target))


def wave_size(device: torch.device | str | int) -> int:
    """The lanes in a wave of a kernel whose tensors are on that device, under the settings in force."""
    return dispatch.expected_site(torch.empty(0, device=device).device).target.wave_size


def compiler_identities() -> dict[str, str | None]:
    """Each back end's compiler, which can build for its targets whether or not it has a device."""
    identities: dict[str, str | None] = {}
    for back_end, name in (("cuda", "sm_80"), ("hip", "gfx942"), ("host", "host")):
        try:
            identities[back_end] = compilers.native(targets.find(name)).identity
        except Error:
            identities[back_end] = None
    return identities


def environment() -> dict[str, str]:
    """The variables that are set and change what the probe finds."""
    return {name: os.environ[name] for name in (*_VARIABLES, *_OWN_VARIABLES) if name in os.environ}


def running_on(place: str) -> tuple[torch.device, AbstractContextManager[None]]:
    """Where to put tensors, and the settings under which they run on that device."""
    kind, _, index = place.partition(":")
    if kind == "opencl":
        return torch.device("cpu"), settings.config(opencl=int(index))
    return torch.device(place), settings.override(opencl=None)


def _add(found: Survey, place: str) -> None:
    where, scope = running_on(place)
    try:
        with scope:
            site = dispatch.expected_site(where)
            if site.contact and site.target.name not in targets.TARGETS:  # there is no telling what it will get
                site = dispatch.site_of(where)
    except (Error, ValueError) as error:
        found.missing[place] = str(error)
        return
    found.devices.append(described := of_site(site, place))
    if described.compiler is None:
        found.missing[place] = described.notes[0]


def of_site(site: dispatch.Site, place: str) -> Capabilities:
    device = site.device
    described = replace(_capabilities(site.target, device.name, device.compiler), device=place)
    if isinstance(device, host.HostDevice):
        described = replace(described, vendor="host", multiprocessors=torch.get_num_threads())
    else:
        described = replace(described, multiprocessors=device.multiprocessors, cache_bytes=device.cache_bytes)
    if isinstance(device, opencl.OpenclDevice):
        described = replace(described, memory_bytes=device.handle.global_mem_size)
    if isinstance(device, Gpu) and site.contact:
        notes = (*described.notes, *site.contact.failures, *_gpu_notes(site.target))
        described = replace(described, memory_bytes=device.properties.total_memory, notes=notes)
        described = replace(described, driver=device.driver, self_test=site.contact.summary)
    return described


def _gpu_notes(target: Target) -> list[str]:
    notes = []
    if target.name not in targets.TARGETS:
        notes.append(
            f"{target.name} is not in the table of targets; the {target.matrix} lowering passed its self-test."
        )
    if target.vendor == "amd" and os.environ.get(_OVERRIDE):
        notes.append(f"{_OVERRIDE}={os.environ[_OVERRIDE]} is set, so {target.name} may not be what the GPU really is.")
    return notes


def _capabilities(target: Target, name: str, find_compiler: Callable[[], compilers.Compiler]) -> Capabilities:
    identity, notes = None, []
    try:
        compiler = find_compiler()
        compiler.options(target)  # raises if it cannot build for the target
        identity = compilers.describe(compiler, target)
    except ToolchainError as error:
        notes.append(str(error))
    instructions = (_ALIASED[target.vendor],) if target.matrix == "alias" else _INSTRUCTIONS.get(target.matrix, ())
    return Capabilities(
        vendor=target.vendor,
        arch=target.name,
        name=name,
        wave_size=target.wave_size,
        lowering=target.matrix,
        matrix_instructions=instructions,
        matrix_types=target.matrix_types,
        async_copy=target.copy != "plain",
        copy=target.copy,
        shared_limit=target.shared_limit,
        compiler=identity,
        notes=tuple(notes),
    )
