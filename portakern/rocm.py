"""Finds ROCm's libraries and points hip-python at them.

A ROCm build of torch brings its own HIP runtime. Left alone, hip-python may open the system's as well,
to which torch's streams and memory mean nothing. So a library that is already loaded always wins.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portakern.errors import ToolchainError

_MAJOR_VERSIONS = {"amdhip64": (7, 6), "hiprtc": (7, 6), "amd_comgr": (3, 2)}  # of ROCm 7's and 6's libraries

_binding_lock = threading.Lock()


@dataclass(frozen=True)
class Binding:
    module: str  # of hip-python
    library: str
    status_type: str
    status_name: str  # a function that returns one of the library's own strings


RUNTIME = Binding("hip", "amdhip64", "hipError_t", "hipGetErrorName")
HIPRTC = Binding("hiprtc", "hiprtc", "hiprtcResult", "hiprtcGetErrorString")


def roots() -> list[Path]:
    """Where ROCm may be installed, the likeliest first."""
    return [*_named_roots(), Path("/opt/rocm")]


def loaded(name: str) -> list[Path]:
    """The copies of a library that this process has, torch's own first."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    paths = {Path(line.split(maxsplit=5)[-1]) for line in lines if name in line}
    in_torch = Path(torch.__file__).resolve().parent / "lib"
    return sorted((path for path in paths if _is_library(path, name)), key=lambda path: (path.parent != in_torch, path))


def load(name: str, beside: Path | None = None) -> Path:
    """Loads a library unless it is loaded already, and returns its path. It belongs with `beside`, if given."""
    copies = loaded(name)
    if copies and (beside is None or not _copies_in(beside.parent, name)):
        return copies[0]
    reason = "was not found"
    for candidate in _candidates(name, beside):
        try:
            ctypes.CDLL(str(candidate))
        except OSError as error:
            if candidate.is_absolute():
                reason = f"would not load ({error})"
            continue
        if found := [candidate.resolve()] if candidate.is_absolute() else loaded(name):
            return found[0]
    raise ToolchainError(f"ROCm's lib{name}.so {reason}: install ROCm 6 or 7, or set ROCM_PATH to where it is.")


def bind(binding: Binding) -> tuple[Any, Path]:
    """hip-python's module for a library, and the path of the copy that it calls."""
    try:
        module = getattr(importlib.import_module("hip"), binding.module)
    except (ImportError, AttributeError) as error:
        raise ToolchainError("AMD targets need hip-python: install portakern with its `amd` extra.") from error
    path = load(binding.library)
    with _binding_lock, _opening(binding, path):
        try:
            its_string = int(getattr(module, binding.status_name)(getattr(module, binding.status_type)(0))[1])
        except RuntimeError as error:
            raise ToolchainError(f"hip-python cannot use {path} ({error}): reinstall the `amd` extra.") from error
    status_name = ctypes.CDLL(str(path))[binding.status_name]
    status_name.restype = ctypes.c_void_p
    if its_string != status_name(0):
        raise ToolchainError(
            f"hip-python already uses another copy of {path}: call portakern.probe() before anything else uses it."
        )
    return module, path


@contextlib.contextmanager
def _opening(binding: Binding, path: Path) -> Iterator[None]:
    """hip-python opens a library at its first call, and has no public way to be told which file."""
    replacement: object
    if hasattr(importlib.import_module("hip"), f"c{binding.module}"):  # up to 7.2
        owner, attribute, replacement = f"hip.c{binding.module}", "DLL", os.fsencode(path)
    else:
        owner, attribute = "rocm.bindings.util.paths", "get_library_path"

        def replacement(name: str, *rest: Any) -> Any:
            return os.fsencode(path) if name == binding.library else original(name, *rest)

    try:
        module = importlib.import_module(owner)
        original = getattr(module, attribute)
    except (ImportError, AttributeError) as error:
        raise ToolchainError(
            "This hip-python cannot be told which ROCm to use: install one from 6.2 to 10.0."
        ) from error
    setattr(module, attribute, replacement)
    try:
        yield
    finally:
        setattr(module, attribute, original)


def _candidates(name: str, beside: Path | None) -> Iterator[Path]:
    for neighbour in [beside] if beside else loaded(RUNTIME.library):
        yield from _copies_in(neighbour.parent, name)
    for root in _named_roots():
        yield from _copies_in(root / "lib", name)
    with contextlib.suppress(ImportError, OSError):  # ROCm installed as Python packages
        yield from importlib.import_module("rocm_sdk").find_libraries(name)
    yield Path(f"lib{name}.so")  # bare names are for the loader to find
    yield from (Path(f"lib{name}.so.{major}") for major in _MAJOR_VERSIONS[name])
    yield from _copies_in(roots()[-1] / "lib", name)


def _named_roots() -> list[Path]:
    return [
        Path(os.environ[name]).expanduser().absolute() for name in ("ROCM_PATH", "ROCM_HOME") if os.environ.get(name)
    ]


def _copies_in(folder: Path, name: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"lib{name}*") if _is_library(path, name))


def _is_library(path: Path, name: str) -> bool:
    """Wheels add a hash to a library's name, and runtime packages have it only with a version."""
    return re.fullmatch(rf"lib{name}(-[0-9a-f]{{8}})?\.so(\.[\w.-]+)?", path.name) is not None
