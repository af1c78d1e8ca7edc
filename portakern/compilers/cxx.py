"""The system's C++ compiler, which builds kernels and their runtime for the host."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from portakern.cache import Binary
from portakern.compilers.base import Compiler
from portakern.errors import CompileError, ToolchainError
from portakern.targets import Target

_MISSING = "CPU tensors need a C++17 compiler: install g++ or clang++, or name one in the CXX environment variable."


class Cxx(Compiler):
    platform = "HOST"
    suffix = ".so"

    def __init__(self, command: list[str]) -> None:
        self._command = command
        try:
            version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise ToolchainError(f"{shlex.join(command)} does not run, and {_MISSING}") from None
        self.identity = f"{version.partition(chr(10))[0]} on {platform.machine()}"

    def options(self, target: Target) -> list[str]:
        return [
            *self._command[1:],
            *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
            *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fsigned-char"),
        ]

    def compile(self, source: str, options: list[str]) -> Binary:
        with tempfile.TemporaryDirectory(prefix="portakern-") as folder:
            output = Path(folder) / "kernel.so"
            command = [self._command[0], *options, "-x", "c++", "-", "-o", str(output)]
            done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
            log = done.stderr.decode(errors="replace")
            if done.returncode:
                raise CompileError(f"{self.identity} refused the kernel:\n{log}")
            return Binary(output.read_bytes(), log)


@functools.cache
def find() -> Cxx:
    if named := shlex.split(os.environ.get("CXX", "")):
        return Cxx(named)
    for name in ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            return Cxx([path])
    raise ToolchainError(_MISSING)
