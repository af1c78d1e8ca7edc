"""The system's C++ compiler, which builds kernels and their runtime for the host."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
from pathlib import Path

from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints, programs
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

_MISSING = "CPU tensors need a C++17 compiler: install g++ or clang++, or name one in the CXX environment variable."


class Cxx(Compiler):
    platform = "HOST"
    suffix = ".so"

    def __init__(self, command: list[str], sanitizes: bool = False) -> None:
        self._command, self._sanitizes = command, sanitizes
        if not (version := programs.ask(*command, "--version")):
            raise ToolchainError(f"{shlex.join(command)} does not run, and {_MISSING}")
        self.identity = f"{version.partition(chr(10))[0]} on {platform.machine()}"
        self.fingerprint = fingerprints.of_programs(*filter(None, map(shutil.which, command)))  # as in "ccache g++"

    def options(self, target: Target) -> list[str]:
        # A sanitized library would end the process as it loads, if the runtime were not there from the start.
        if self._sanitizes and not hasattr(ctypes.CDLL(None), "__asan_init"):
            variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.sanitizer_variables().items())
            raise ToolchainError(f"PORTAKERN_SANITIZE needs AddressSanitizer preloaded: start Python with {variables}")
        # An emulated target is there to be checked, on small inputs, and then most of the wait is for the compiler.
        level = "-O2" if target.name == "host" else "-O1"
        return [
            *self._command[1:],
            *(("-O1", "-g1", "-fsanitize=address", "-fno-omit-frame-pointer") if self._sanitizes else (level,)),
            *("-std=c++17", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
            *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fsigned-char"),
        ]

    def sanitizer_variables(self) -> dict[str, str]:
        """The environment in which a new Python process can run this compiler's sanitized kernels."""
        names = ["libasan.so"]
        if "clang" in self.identity:
            names = [f"libclang_rt.asan-{platform.machine()}.so", "libclang_rt.asan.so"]
        runtime = next(filter(None, map(self._library, names)), None)
        if runtime is None:
            raise ToolchainError(f"{self.identity} has no AddressSanitizer runtime: install its {names[0]}.")
        # The runtime looks for C++'s exception functions only as it starts, and Python itself leaks.
        preloaded = filter(None, (runtime, self._library("libstdc++.so")))
        return {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}

    def _library(self, name: str) -> str | None:
        path = Path(programs.ask(*self._command, f"-print-file-name={name}").strip())
        return str(path.resolve()) if path.is_absolute() and path.is_file() else None

    def compile(self, source: str, options: list[str]) -> Binary:
        command = [self._command[0], *options, programs.SOURCE, "-o", programs.OUTPUT]
        done = programs.run(command, source, self._environment())
        if done.status:
            raise CompileError(f"{self.identity} refused the kernel:\n{done.log}")
        return Binary(done.output, done.log)

    def _environment(self) -> dict[str, str] | None:
        """The compiler is much slower with the sanitizer loaded into it."""
        return {**os.environ, "LD_PRELOAD": ""} if self._sanitizes else None


@functools.cache
def find() -> Cxx:
    sanitize = os.environ.get("PORTAKERN_SANITIZE", "").strip()
    if sanitize not in ("", "0", "1"):
        raise ToolchainError(f"PORTAKERN_SANITIZE must be 0 or 1, got {sanitize!r}")
    if named := shlex.split(os.environ.get("CXX", "")):
        return Cxx(named, sanitize == "1")
    for name in ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            return Cxx([path], sanitize == "1")
    raise ToolchainError(_MISSING)
