"""Where the C++ lives: inside the package when installed, beside it in a checkout."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
BACKENDS = _ROOT / "backends"
INCLUDE_DIRS = (KERNELS, BACKENDS)


@functools.cache
def self_test_source(name: str) -> str:
    return (KERNELS / "self_test" / f"{name}.cpp").read_text(encoding="utf-8")


@functools.cache
def header_digest() -> str:
    """Changes whenever any header does."""
    digest = hashlib.sha256()
    for folder in INCLUDE_DIRS:
        for inner, _, names in sorted(os.walk(folder)):  # pathlib would take longer than loading a cached kernel
            for name in sorted(name for name in names if name.endswith(".h")):
                with open(os.path.join(inner, name), "rb") as header:
                    digest.update(f"{inner[len(str(folder)) :]}/{name}\0".encode() + header.read() + b"\0")
    return digest.hexdigest()
