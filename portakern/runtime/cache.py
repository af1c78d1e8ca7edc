"""Compiled kernels on disk. Nothing that goes wrong here fails a call: the kernel is just compiled again.

An entry is code that will be run, so it is read only if nobody but this user or root could have written it. The folder
is opened once and judged by its descriptor, which a later change of a link or of a parent folder cannot redirect.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import stat
import struct
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs

SUFFIX = ".pkbin"
DEFAULT_LIMIT_MIB = 1024

_OURS = re.compile(r"[0-9a-f]{40}\.pkbin(\.[0-9a-f]{16}\.part)?")  # an entry, or one that is being written
_DIGEST_BYTES = 32  # an entry begins with a digest of its name and of the rest
_LOG_LENGTH = struct.Struct("<I")
_ABANDONED_SECONDS = 3600  # an unfinished file that old was left by a process that died


@dataclass(frozen=True)
class Binary:
    image: bytes
    log: str  # what the compiler said


@dataclass(frozen=True)
class Usage:
    entries: int
    bytes: int


class UnsafeFolderError(OSError):
    """Others could put code in the cache's folder."""


def folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("PORTAKERN_CACHE") or platformdirs.user_cache_dir("portakern")))


def limit_bytes() -> int:
    given = os.environ.get("PORTAKERN_CACHE_MIB", "").strip()
    if given and not given.isdecimal():
        raise ValueError(f"PORTAKERN_CACHE_MIB must be a whole number of MiB, got {given!r}")
    return int(given or DEFAULT_LIMIT_MIB) * 2**20


def get_or_build(
    key: Sequence[str], build: Callable[[], Binary], still_holds: Callable[[], bool] = lambda: True
) -> Binary:
    """`key` must hold everything that the binary depends on. `still_holds` says whether it does after the build."""
    limit = limit_bytes()
    if cached := get(key):
        return cached
    binary = build()
    if still_holds():
        with contextlib.suppress(OSError), _opened(creates=True) as descriptor:
            _write(descriptor, _name(key), binary, limit)
    return binary


def get(key: Sequence[str]) -> Binary | None:
    try:
        with _opened() as descriptor:
            return _read(descriptor, _name(key))
    except UnsafeFolderError as error:
        warnings.warn(f"{error} Until then, every process compiles its own kernels.", stacklevel=1)
    except OSError:
        pass
    return None


def usage() -> Usage:
    """Raises OSError if the folder is there and cannot be used."""
    with contextlib.suppress(FileNotFoundError), _opened() as descriptor:
        return _usage_of(_files(descriptor))
    return Usage(0, 0)


def images() -> set[bytes]:
    """Of all the entries that are sound."""
    with _opened() as descriptor:
        return {binary.image for name in _files(descriptor) if (binary := _read(descriptor, name, uses=False))}


def require_writable() -> None:
    """Raises OSError unless a new entry would be kept."""
    with _opened(creates=True) as descriptor, _aside(descriptor, "0" * 40 + SUFFIX, b"\0"):
        pass


def clear() -> Usage:
    """Removes our files and no others, and says what they were."""
    with contextlib.suppress(FileNotFoundError), _opened() as descriptor:
        files = _files(descriptor)
        for name in files:
            _remove(descriptor, name)
        return _usage_of(files)
    return Usage(0, 0)


@contextlib.contextmanager
def _opened(creates: bool = False) -> Iterator[int]:
    path = folder()
    if creates:
        path.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_trusted(os.fstat(descriptor)):
            raise UnsafeFolderError(
                f"portakern does not use {path}, because another user can write to it: "
                "run chmod go-w on it if it is yours, or name a folder of your own in PORTAKERN_CACHE."
            )
        yield descriptor
    finally:
        os.close(descriptor)


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _name(key: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(key)).encode()).hexdigest()[:40] + SUFFIX


def _digest(name: str, rest: bytes) -> bytes:
    return hashlib.sha256(name.encode() + rest).digest()


def _read(descriptor: int, name: str, uses: bool = True) -> Binary | None:
    # Without O_NONBLOCK, opening a pipe that had this name would wait for ever.
    with open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK, dir_fd=descriptor)) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and _is_trusted(status)):
            return None
        digest, rest = file.read(_DIGEST_BYTES), file.read()
        if digest != _digest(name, rest):
            return None
        if uses:
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # eviction goes by this time
    log_end = _LOG_LENGTH.size + _LOG_LENGTH.unpack_from(rest)[0]
    return Binary(rest[log_end:], rest[_LOG_LENGTH.size : log_end].decode())


def _write(descriptor: int, name: str, binary: Binary, limit: int) -> None:
    """Writes aside and renames, so that no reader ever sees half a file. No lock is taken, so none can be left held."""
    log = binary.log.encode(errors="replace")
    rest = _LOG_LENGTH.pack(len(log)) + log + binary.image
    data = _digest(name, rest) + rest
    if len(data) > limit:
        return
    _evict(descriptor, limit - len(data))
    with _aside(descriptor, name, data) as aside:
        os.replace(aside, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)


@contextlib.contextmanager
def _aside(descriptor: int, name: str, data: bytes) -> Iterator[str]:
    aside = f"{name}.{secrets.token_hex(8)}.part"
    try:
        with open(aside, "xb", opener=partial(os.open, mode=0o600, dir_fd=descriptor)) as file:
            file.write(data)
        yield aside
    finally:
        _remove(descriptor, aside)


def _evict(descriptor: int, room: int) -> None:
    """Removes abandoned files, and the entries that were used longest ago until the others fit."""
    abandoned_before = time.time() - _ABANDONED_SECONDS
    for name, status in sorted(_files(descriptor).items(), key=lambda file: -file[1].st_mtime_ns):
        is_entry = name.endswith(SUFFIX)
        room -= status.st_size * is_entry
        if room < 0 if is_entry else status.st_mtime < abandoned_before:
            _remove(descriptor, name)


def _files(descriptor: int) -> dict[str, os.stat_result]:
    found = {}
    for name in filter(_OURS.fullmatch, os.listdir(descriptor)):
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            found[name] = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
    return {name: status for name, status in found.items() if not stat.S_ISDIR(status.st_mode)}


def _usage_of(files: dict[str, os.stat_result]) -> Usage:
    return Usage(sum(name.endswith(SUFFIX) for name in files), sum(status.st_size for status in files.values()))


def _remove(descriptor: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=descriptor)
