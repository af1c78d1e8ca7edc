"""Points hip-python at the HIP runtime that torch loaded.

Left alone, it may open the system's as well, to which torch's streams and memory mean nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from portakern.runtime import rocm
from portakern.runtime.errors import ToolchainError

_lock = threading.Lock()


@functools.cache
def runtime() -> tuple[Any, ctypes.CDLL]:
    """hip-python's module, and the library that it calls."""
    try:
        from hip import hip
    except ImportError as error:
        raise ToolchainError("AMD GPUs need hip-python: install portakern with its `amd` extra.") from error
    path = rocm.locate(rocm.RUNTIME)
    try:
        library = ctypes.CDLL(str(path))
        with _lock, _opening(path):
            its_string = int(hip.hipGetErrorName(hip.hipError_t.hipSuccess)[1])
    except (OSError, RuntimeError) as error:
        raise ToolchainError(f"The HIP runtime would not load ({error}): reinstall ROCm.") from error
    library.hipGetErrorName.restype = ctypes.c_void_p
    if its_string != library.hipGetErrorName(0):  # each copy has its own strings
        raise ToolchainError(
            f"hip-python already uses a HIP runtime other than {path}: call portakern.probe() before you use it."
        )
    return hip, library


@contextlib.contextmanager
def _opening(path: Path) -> Iterator[None]:
    """hip-python opens the runtime at its first call, and has no public way to be told which file."""

    def library_path(name: str, *rest: Any) -> Any:
        return os.fsencode(path) if name == rocm.RUNTIME else original(name, *rest)

    settings = (
        ("hip.chip", "DLL", os.fsencode(path)),  # up to 7.2
        ("rocm.bindings.util.paths", "get_library_path", library_path),
    )
    for owner, attribute, replacement in settings:
        try:
            module = importlib.import_module(owner)
            original = getattr(module, attribute)
        except (ImportError, AttributeError):
            continue
        setattr(module, attribute, replacement)
        try:
            yield
        finally:
            setattr(module, attribute, original)
        return
    yield  # a release that has neither finds the runtime by itself, and the caller checks which it found
