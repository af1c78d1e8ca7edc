"""hipRTC, through hip-python."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from portakern.cache import Binary
from portakern.compilers.base import Compiler
from portakern.errors import CompileError, ToolchainError
from portakern.targets import Target

_MISSING = "AMD targets need ROCm's hipRTC on the loader path and hip-python: install ROCm and portakern's `amd` extra."


class Hiprtc(Compiler):
    platform = "HIP"
    suffix = ".hsaco"

    def __init__(self, hiprtc: Any) -> None:
        self._hiprtc = hiprtc
        _, major, minor = hiprtc.hiprtcVersion()
        self.identity = f"hipRTC {major}.{minor}"

    def options(self, target: Target) -> list[str]:
        options = [f"--offload-arch={target.name}", "-std=c++17", "-O3", "-fno-strict-aliasing"]
        if target.matrix == "alias":
            options.append(f"-I{_rocwmma_include_dir()}")
        return options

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


def _rocwmma_include_dir() -> Path:
    folder = Path(os.environ.get("ROCWMMA_INCLUDE") or Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "include"))
    if not (folder / "rocwmma" / "rocwmma.hpp").is_file():
        raise ToolchainError("The alias lowering needs rocWMMA's headers: install rocwmma-dev, or set ROCWMMA_INCLUDE.")
    return folder


@functools.cache
def find() -> Hiprtc:
    try:
        from hip import hiprtc

        return Hiprtc(hiprtc)
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(_MISSING) from error
