"""Runs compilers that are programs of their own."""

from __future__ import annotations

import errno
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from portakern.runtime.errors import ToolchainError

SOURCE, OUTPUT = "kernel.cpp", "kernel.bin"  # what a command calls its two files

# A child that is forked while a program starts would inherit its pipes, and we would wait until that child had ended.
_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


@dataclass(frozen=True)
class Done:
    status: int
    printed: str
    log: str
    output: bytes  # empty if it failed


def run(command: Sequence[str], source: str, environment: Mapping[str, str] | None = None) -> Done:
    """Gives the program a private folder for SOURCE and OUTPUT.

    `#include "..."` looks beside the source first. From standard input, that would be the working folder.
    """
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="portakern-"))  # a TemporaryDirectory would go when a forked child ends
        (folder / SOURCE).write_text(source, encoding="utf-8")
        words = [str(folder / word) if word in (SOURCE, OUTPUT) else word for word in command]
        status, printed, log = _wait_for(words, environment)
        if status and os.strerror(errno.ENOSPC) in log:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return Done(status, printed, log.replace(f"{folder}/", ""), b"" if status else (folder / OUTPUT).read_bytes())
    except OSError as error:
        raise ToolchainError(
            f"{command[0]} could not run ({error}): check that it is installed, and that TMPDIR has room."
        ) from None
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def ask(*command: str) -> str:
    """All that a program prints, such as its version. Empty if it fails."""
    try:
        status, printed, log = _wait_for(command, None)
    except OSError:
        return ""
    return "" if status else printed + log


def _wait_for(command: Sequence[str], environment: Mapping[str, str] | None) -> tuple[int, str, str]:
    with _starting:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment,
            encoding="utf-8", errors="replace",
        )  # fmt: skip
    with process:
        try:
            printed, log = process.communicate()
        finally:
            process.kill()  # if we were interrupted
    return process.returncode, printed, log
