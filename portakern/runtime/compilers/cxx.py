"""The system's C++ compiler, which builds kernels and their runtime for the host."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from portakern.runtime import sources
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints, programs
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

_MISSING = "CPU tensors need a C++17 compiler: install g++ or clang++, or name one in the CXX environment variable."
_HEADER = "#include <portakern.h>\n"  # how a kernel's source begins
_BUILDS_BEFORE_PRECOMPILING = 3  # precompiling the header costs about as much as parsing it that often
_C_LIBRARIES_ONLY = ("-nodefaultlibs", "-lm", "-lc", "-lgcc", "-Wl,-z,defs")  # fails if the kernel needs another

# Without these passes of -O1, g++ takes a sixth less time, and an emulated kernel runs almost as fast.
_COSTLY_PASSES = (
    *("ipa-modref", "ipa-profile", "ipa-pure-const", "ipa-reference", "ipa-reference-addressable"),
    *("tree-bit-ccp", "tree-dominator-opts", "tree-dse", "tree-pta", "tree-reassoc", "tree-sink", "tree-slsr"),
    *("cprop-registers", "dse", "forward-propagate", "if-conversion", "if-conversion2", "move-loop-invariants"),
    *("reorder-blocks", "shrink-wrap", "split-wide-types", "ssa-phiopt", "thread-jumps"),
)


class Cxx(Compiler):
    platform = "HOST"
    suffix = ".so"

    def __init__(self, command: list[str], sanitizes: bool = False) -> None:
        self._command, self._sanitizes = command, sanitizes
        if not (version := programs.ask(*command, "--version")):
            raise ToolchainError(f"{shlex.join(command)} does not run, and {_MISSING}")
        self.identity = f"{version.partition(chr(10))[0]} on {platform.machine()}"
        self.fingerprint = fingerprints.of_programs(*filter(None, map(shutil.which, command)))  # as in "ccache g++"
        gcc = re.search(r"\) (\d+)\.\d.*Free Software Foundation", version, re.DOTALL)
        # Other compilers and linkers refuse some of the options that save time.
        self._is_recent_gcc = platform.system() == "Linux" and gcc is not None and int(gcc[1]) >= 11
        self._builds: collections.Counter[tuple[str, ...]] = collections.Counter()

    def options(self, target: Target) -> list[str]:
        # A sanitized library would end the process as it loads, if the runtime were not there from the start.
        if self._sanitizes and not hasattr(ctypes.CDLL(None), "__asan_init"):
            variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.sanitizer_variables().items())
            raise ToolchainError(f"PORTAKERN_SANITIZE needs AddressSanitizer preloaded: start Python with {variables}")
        return [
            *self._command[1:],
            *self._optimization(target),
            *(("-g1", "-fsanitize=address", "-fno-omit-frame-pointer") if self._sanitizes else ()),
            *("-std=c++17", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
            *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fsigned-char"),
        ]

    def _optimization(self, target: Target) -> list[str]:
        if target.name == "host":
            return ["-O1" if self._sanitizes else "-O2"]
        # An emulated target is there to be checked, on small inputs, and then most of the wait is for the compiler.
        if not self._is_recent_gcc:
            return ["-O1"]
        checks_by_calls = ["--param=asan-instrumentation-with-call-threshold=0"] if self._sanitizes else []
        return ["-O1", *(f"-fno-{name}" for name in _COSTLY_PASSES), *checks_by_calls]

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
        done = self._run_with_shortcuts(source, options)
        if done is None or done.status:  # the shortcuts never decide whether it builds, nor how an error reads
            done = self._run(source, options)
        if done.status:
            raise CompileError(f"{self.identity} refused the kernel:\n{done.log}")
        return Binary(done.output, done.log)

    def _run_with_shortcuts(self, source: str, options: list[str]) -> programs.Done | None:
        """Parsing portakern.h and searching libstdc++ are over a third of a small kernel's build."""
        if not (self._is_recent_gcc and source.startswith(_HEADER)):
            return None
        self._builds[key := tuple(options)] += 1
        if self._builds[key] <= _BUILDS_BEFORE_PRECOMPILING:
            return None
        if header := _precompiled_header(self, key, sources.header_digest()):
            with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="portakern-") as folder:
                Path(folder, "header.h.gch").write_bytes(header)
                libraries = () if self._sanitizes else _C_LIBRARIES_ONLY
                return self._run(source, [*options, "-include", f"{folder}/header.h"], libraries)
        return None

    def _run(self, source: str, options: list[str], libraries: tuple[str, ...] = ()) -> programs.Done:
        command = [self._command[0], *options, programs.SOURCE, *libraries, "-o", programs.OUTPUT]
        # The compiler is much slower with the sanitizer loaded into it.
        return programs.run(command, source, {**os.environ, "LD_PRELOAD": ""} if self._sanitizes else None)


@functools.lru_cache(maxsize=16)
def _precompiled_header(compiler: Cxx, options: tuple[str, ...], digest: str) -> bytes:
    """About 7 MB, kept in memory so that no file outlives a build. Empty if it fails, or the headers have changed."""
    header = compiler._run(_HEADER, [*options, "-c", "-x", "c++-header"]).output
    return header if digest == sources.header_digest.__wrapped__() else b""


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
