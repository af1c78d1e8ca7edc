"""Digests of what shapes a binary from outside the package: a compiler's own files, and other people's headers."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

_HEAD_BYTES = 65536  # holds a program's build ID and its table of segments, or all of a wrapper script
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.M)


def of_programs(*paths: str | Path) -> str:
    """Tells builds with one version number apart. Paths and times do not count, so a copy of one is the same."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            with open(path, "rb") as file:
                digest.update(b"%d\0%b" % (os.fstat(file.fileno()).st_size, file.read(_HEAD_BYTES)))
        except OSError:  # it may be run and not read
            digest.update(os.fsencode(path))
    return digest.hexdigest()


def of_includes(source: str, folders: Iterable[Path] = ()) -> str:
    """Of each file that the source includes by its full path or from those folders, and of all that they include."""
    digest, seen, roots = hashlib.sha256(), set(), list(folders)
    waiting: list[tuple[bytes, list[Path]]] = [(source.encode(), [])]
    while waiting:
        text, beside = waiting.pop()
        for name in map(os.fsdecode, _INCLUDE.findall(text)):
            places = [Path(name)] if os.path.isabs(name) else [folder / name for folder in (*beside, *roots)]
            for path in filter(_is_readable, places):
                if (real := path.resolve()) not in seen:
                    seen.add(real)
                    waiting.append((path.read_bytes(), [path.parent]))
                    digest.update(waiting[-1][0] + b"\0")
    return digest.hexdigest()


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)
