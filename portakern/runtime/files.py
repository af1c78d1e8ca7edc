"""Files that users keep: checked before a long run, and written so that no reader sees half of one."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path


def require_writable(path: Path) -> None:
    """Makes the file's folder. Raises ValueError if the file could not be written."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    try:
        if not _is_stream(path):
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        reason = f"{error.filename} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"cannot write {path}: {reason}") from None
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot write {path}: it is read-only")


def write(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(path):
        path.write_bytes(data)
        return
    path = path.resolve()  # a link stays a link
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".portakern-") as folder:
        aside = Path(folder) / path.name
        aside.write_bytes(data)
        if path.exists():
            shutil.copymode(path, aside)
        os.replace(aside, path)


def _is_stream(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return path.exists() and not path.is_file()
