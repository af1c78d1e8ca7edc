"""Finds ROCm's libraries, without loading any. A ROCm build of torch brings its own, and those always win."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from portakern.runtime.errors import ToolchainError

RUNTIME, HIPRTC, COMGR = "amdhip64", "hiprtc", "amd_comgr"

_USUAL_ROOT = Path("/opt/rocm")


def roots() -> list[Path]:
    """Where ROCm may be installed, the likeliest first."""
    return [*_named_roots(), _USUAL_ROOT]


def loaded(name: str) -> list[Path]:
    """The copies of a library that this process has, torch's own first."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    paths = {Path(line.split(maxsplit=5)[-1]) for line in lines if name in line}
    in_torch = Path(torch.__file__).resolve().parent / "lib"
    return sorted((path for path in paths if _is_library(path, name)), key=lambda path: (path.parent != in_torch, path))


def locate(name: str, beside: Path | None = None) -> Path:
    """The file of a library: the one in the folder of `beside` if there is one, or else the one that is loaded."""
    for path in _candidates(name, beside):
        if path.is_file():
            return path.resolve()
    raise ToolchainError(f"ROCm's lib{name}.so was not found: install ROCm 6 or 7, or set ROCM_PATH to where it is.")


def _candidates(name: str, beside: Path | None) -> Iterator[Path]:
    if beside is not None:
        yield from _copies_in(beside.parent, name)
    yield from loaded(name)
    for folder in (*(path.parent for path in loaded(RUNTIME)), *(root / "lib" for root in _named_roots())):
        yield from _copies_in(folder, name)
    with contextlib.suppress(ImportError, OSError):  # ROCm installed as Python packages
        yield from map(Path, importlib.import_module("rocm_sdk").find_libraries(name))
    on_loader_path = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    of_system = (f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/lib64", "/usr/lib")
    for place in (*on_loader_path, f"{sys.prefix}/lib", f"{_USUAL_ROOT}/lib", *of_system):
        yield from _copies_in(Path(place), name)


def _named_roots() -> list[Path]:
    return [Path(os.environ[name]).expanduser() for name in ("ROCM_PATH", "ROCM_HOME") if os.environ.get(name)]


def _copies_in(folder: Path, name: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"lib{name}*") if _is_library(path, name))


def _is_library(path: Path, name: str) -> bool:
    """Wheels may add a hash to a library's name, and runtime packages have it only with a version."""
    return re.fullmatch(rf"lib{name}(-[0-9a-f]{{8}})?\.so(\.[\w.-]+)?", path.name) is not None
