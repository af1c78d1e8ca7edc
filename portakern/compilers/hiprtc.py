"""hipRTC, through hip-python."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from pathlib import Path
from typing import Any

from portakern import cache, rocm
from portakern.cache import Binary
from portakern.compilers import rocwmma
from portakern.compilers.base import Compiler
from portakern.errors import CompileError, ToolchainError
from portakern.targets import Target

OPTIONS = ("-std=c++17", "-O3", "-fno-strict-aliasing")

# hiprtcVersion() gives the interface's version, which is the same in every release. So the compiler is asked.
_VERSION_SOURCE = """
#define SPELL(x) #x
#define TEXT(x) SPELL(x)
extern "C" { __attribute__((device, used)) char versions[] =
    "pk_versions " TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR) "." TEXT(HIP_VERSION_PATCH)
    " " __clang_version__; }
"""


class Hiprtc(Compiler):
    platform = "HIP"
    suffix = ".hsaco"

    def __init__(self, hiprtc: Any, library: Path, comgr: Path) -> None:
        self._hiprtc = hiprtc
        self.architectures = _known_architectures(comgr)
        self.identity = f"hipRTC in {library.parent}"  # for an error while asking it
        self.identity = self._ask_identity(library, comgr)

    def options(self, target: Target) -> list[str]:
        if target.name not in self.architectures:  # hipRTC itself would crash
            raise ToolchainError(
                f"{self.identity} cannot build for {target.name}: install a newer ROCm, and a PyTorch built for it."
            )
        return [
            f"--offload-arch={target.name}",
            *OPTIONS,
            *(rocwmma.find().options if target.matrix == "alias" else ()),
        ]

    def compile(self, source: str, options: list[str]) -> Binary:
        hiprtc = self._hiprtc
        _, program = hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.cpp", 0, [], [])
        try:
            (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
            log = bytearray(hiprtc.hiprtcGetProgramLogSize(program)[1])
            if log:
                hiprtc.hiprtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(f"{self.identity} refused the kernel:\n{text}")
            image = bytearray(hiprtc.hiprtcGetCodeSize(program)[1])
            hiprtc.hiprtcGetCode(program, image)
            return Binary(bytes(image), text)
        finally:
            hiprtc.hiprtcDestroyProgram(program.createRef())

    def _ask_identity(self, *libraries: Path) -> str:
        files = [f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in libraries]
        options = [f"--offload-arch={'gfx90a' if 'gfx90a' in self.architectures else max(self.architectures)}"]
        image = cache.get_or_build([_VERSION_SOURCE, *files], lambda: self.compile(_VERSION_SOURCE, options)).image
        hip, _, clang = image.partition(b"pk_versions ")[2].partition(b"\0")[0].decode().partition(" ")
        commit = re.search(r"\b[0-9a-f]{40}\b", clang)
        return f"hipRTC {hip} (clang {clang.split()[0]}{f' {commit[0][:8]}' if commit else ''})"


def _known_architectures(comgr: Path) -> frozenset[str]:
    library, count, name = ctypes.CDLL(str(comgr)), ctypes.c_size_t(), ctypes.c_char_p()
    library.amd_comgr_get_isa_count(ctypes.byref(count))
    names = set()
    for index in range(count.value):
        library.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.add((name.value or b"").decode().partition("--")[2].partition(":")[0])  # amdgcn-amd-amdhsa--gfx942
    return frozenset(names)


@functools.cache
def find() -> Hiprtc:
    hiprtc, library = rocm.bind(rocm.HIPRTC)
    return Hiprtc(hiprtc, library, rocm.load("amd_comgr", beside=library))
