"""A bare clang, which builds the native AMD lowerings without ROCm. It stands in where hipRTC lacks a target."""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Iterator

from portakern.runtime import rocm
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints, hiprtc, programs
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

_OLDEST, _NEWEST = 19, 30  # the LLVM versions that are looked for


class HipClang(Compiler):
    platform = "HIP"
    suffix = ".hsaco"

    def __init__(self, path: str, version: str) -> None:
        self._path = path
        self.identity = f"clang {version} (not hipRTC)"
        self.fingerprint = fingerprints.of_programs(path)
        self.architectures = frozenset(
            re.findall(r"gfx\w+", programs.ask(path, "--target=amdgcn", "-nogpulib", "-mcpu=help"))
        )

    def options(self, target: Target) -> list[str]:
        if target.matrix == "alias":
            raise ToolchainError("The alias lowering needs hipRTC: install ROCm.")
        if target.name not in self.architectures:
            raise ToolchainError(f"{self.identity} cannot build for {target.name}: install a newer clang.")
        bare = ("--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")
        return [f"--offload-arch={target.name}", *bare, *hiprtc.OPTIONS]

    def compile(self, source: str, options: list[str]) -> Binary:
        done = programs.run([self._path, *options, "-x", "hip", programs.SOURCE, "-o", programs.OUTPUT], source)
        if done.status:
            raise CompileError(f"{self.identity} refused the kernel:\n{done.log}")
        return Binary(done.output, done.log)


def llvm_tools(name: str) -> Iterator[str]:
    """The paths of an LLVM program: ROCm's own, and then the system's, the newest first."""
    in_rocm = [str(root / folder / name) for root in rocm.roots() for folder in ("llvm/bin", "lib/llvm/bin")]
    numbered = [f"{name}-{version}" for version in range(_NEWEST, _OLDEST - 1, -1)]
    return filter(None, map(shutil.which, (*in_rocm, *numbered, name)))


def _has_linker(clang: str) -> bool:
    return bool(shutil.which("lld", path=os.path.dirname(os.path.realpath(clang))) or shutil.which("lld"))


@functools.cache
def find() -> HipClang:
    usable = []
    for path in llvm_tools("clang"):
        version = re.search(r"clang version ((\d+)\S*)", programs.ask(path, "--version"))
        if version and int(version[2]) >= _OLDEST and _has_linker(path):
            usable.append((int(version[2]), path, version[1]))
    if not usable:
        raise ToolchainError(f"To build without hipRTC, install clang and lld, version {_OLDEST} or later.")
    return HipClang(*max(usable)[1:])
