"""Loads a shared object from its bytes."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import tempfile

from portakern.runtime.errors import ToolchainError

_numbers = itertools.count(1)


@functools.cache  # a library is never unloaded, and a process may have only so many mappings
def load(image: bytes) -> ctypes.CDLL:
    """From memory, where nobody else can reach it and no disk need be writable; or failing that from a file."""
    is_sanitized = b"__asan_init" in image  # the sanitizer's report takes its line numbers from a file
    if not is_sanitized and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return _from_memory(image)
    try:
        return _from_file(image, keeps=is_sanitized)
    except OSError as error:
        raise ToolchainError(
            f"A host kernel would not load ({error}); TMPDIR must have room, and allow execution."
        ) from None


def _from_memory(image: bytes) -> ctypes.CDLL:
    # The loader knows a library by its path, and descriptors come round again. So each spells the path in a new way.
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_numbers):b}")
    with open(os.memfd_create("portakern"), "wb") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")


def _from_file(image: bytes, keeps: bool) -> ctypes.CDLL:
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix=f"portakern-{next(_numbers)}-", suffix=".so"))
        file.write(image)
        file.flush()
        if keeps:
            atexit.register(cleanup.pop_all().close)
        return ctypes.CDLL(file.name)
