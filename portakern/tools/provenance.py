"""What a saved report says of where its figures came from, so that someone without that machine can act on them."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from portakern import inspection
from portakern.runtime import cache, settings, sources
from portakern.runtime.dispatch import Site
from portakern.runtime.errors import ToolchainError
from portakern.runtime.kernel import Kernel
from portakern.tools import capabilities

_PACKAGES = ("portakern", "numpy", "cuda-bindings", "hip-python", "pyopencl")
_START = r"(?:(?<![\w.:/>~])|(?<=-I))"  # of a path
_FOLDERS = re.compile(_START + r"(?:~|(?!/(?:dev|sys|proc)/))(?:/[^\s/'\":]+)*/(?=[\w.])")


def machine() -> dict[str, str]:
    """Without its name, which is often its owner's."""
    return {"system": platform.platform(), "processor": platform.machine()}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {**found, "headers": sources.header_digest()[:12]}


def device(site: Site) -> dict[str, Any]:
    """As `portakern probe` tells of it."""
    found = capabilities.of_site(site, str(site.device.torch_device))
    return without_paths({**asdict(found), "environment": capabilities.environment()})


@contextlib.contextmanager
def noting_kernels() -> Iterator[list[dict[str, Any]]]:
    """On leaving, even by an error, holds the tiles and resources of each kernel that a call inside it used."""
    described: list[dict[str, Any]] = []
    log = settings.KernelLog()
    try:
        with settings.override(log=log):
            yield described
    finally:
        described += [_kernel(*used) for used in log.kernels]


def numbers_in(table: list[dict[str, Any]], kernels: list[dict[str, Any]]) -> list[int]:
    """Adds those that the table lacks."""
    table += [kernel for n, kernel in enumerate(kernels) if kernel not in table and kernel not in kernels[:n]]
    return [table.index(kernel) for kernel in kernels]


def without_paths(value: Any) -> Any:
    """Messages, logs and tracebacks keep a file's own name, and its place within portakern."""
    if isinstance(value, dict):
        return {key: without_paths(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_paths(part) for part in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    # These may hold spaces, and a home folder ends in its user's name.
    private = (sys.prefix, str(cache.folder()), tempfile.gettempdir(), os.path.expanduser("~"))
    for folder, name in ((str(sources.KERNELS.parent), "<portakern>"), *((folder, "~") for folder in private)):
        value = re.sub(rf"{_START}{re.escape(folder)}(?![\w.-])", name, value) if folder != "/" else value
    return _FOLDERS.sub(".../", value)


def _kernel(kernel: Kernel, site: Site) -> dict[str, Any]:
    config = getattr(kernel, "config", kernel.defines)
    plain = {name: x if isinstance(x, int) else str(getattr(x, "source", x)) for name, x in config.items()}
    described: dict[str, Any] = {"name": kernel.name, "config": plain}
    if site.device.compiler().platform in ("CUDA", "HIP"):
        with contextlib.suppress(ToolchainError):  # nothing here can read the binary
            described |= inspection.resources_of(kernel, site.target, site.device.compiler())
    return described
