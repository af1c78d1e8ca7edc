"""Compiled kernels on disk. Nothing that goes wrong here is an error: the kernel is just compiled again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import platformdirs

SUFFIX = ".pkbin"
_HEADER = struct.Struct("<32sI")  # a digest of the rest, and the log's length


@dataclass(frozen=True)
class Binary:
    image: bytes
    log: str  # what the compiler said


def folder() -> Path:
    return Path(os.environ.get("PORTAKERN_CACHE") or platformdirs.user_cache_dir("portakern")).expanduser()


def get_or_build(key: Iterable[str], build: Callable[[], Binary]) -> Binary:
    """`key` must hold everything that the binary depends on."""
    path = folder() / (hashlib.sha256(repr(list(key)).encode()).hexdigest()[:40] + SUFFIX)
    if cached := _read(path):
        return cached
    binary = build()
    with contextlib.suppress(OSError):
        _write(path, binary)
    return binary


def _read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes()
        digest, log_length = _HEADER.unpack_from(data)
    except (OSError, struct.error):
        return None
    if hashlib.sha256(data[len(digest) :]).digest() != digest:
        return None
    body = data[_HEADER.size :]
    return Binary(body[log_length:], body[:log_length].decode())


def _write(path: Path, binary: Binary) -> None:
    """Writes aside and renames, so that no reader ever sees half a file."""
    log = binary.log.encode()
    rest = struct.pack("<I", len(log)) + log + binary.image
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, aside = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(handle, "wb") as file:
            file.write(hashlib.sha256(rest).digest() + rest)
        os.chmod(aside, 0o644)  # a cache may be warmed by one user and read by another
        os.replace(aside, path)
    except OSError:
        os.unlink(aside)
        raise
