"""NVRTC, through cuda-bindings. It makes cubins, because an older driver rejects a newer compiler's PTX."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from portakern.cache import Binary
from portakern.compilers.base import Compiler
from portakern.errors import CompileError, ToolchainError
from portakern.targets import Target

_MISSING = "NVIDIA targets need NVRTC and cuda-bindings: install portakern with its `nvidia` extra."


class Nvrtc(Compiler):
    platform = "CUDA"
    suffix = ".cubin"

    def __init__(self, nvrtc: Any) -> None:
        self._nvrtc = nvrtc
        _, self._major, minor = nvrtc.nvrtcVersion()
        self.identity = f"NVRTC {self._major}.{minor}"

    def options(self, target: Target) -> list[str]:
        if int(target.name[3:].rstrip("af")) not in self._nvrtc.nvrtcGetSupportedArchs()[1]:
            raise ToolchainError(f"{self.identity} cannot build for {target.name}: install an NVRTC that can.")
        options = [f"-arch={target.name}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
        if target.matrix == "alias":
            options += [f"-I{folder}" for folder in _wmma_include_dirs(self._major)]
        return options

    def compile(self, source: str, options: list[str]) -> Binary:
        nvrtc = self._nvrtc
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cpp", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(f"{self.identity} refused the kernel ({status.name}):\n{text}")
            image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, image)
            return Binary(bytes(image), text)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _wmma_include_dirs(major: int) -> list[Path]:
    """<mma.h> is spread over up to three wheels, or lies in a toolkit."""
    in_wheels = (f"cu{major}", "cuda_runtime", "cuda_nvcc", "cuda_cccl")
    roots = [Path(entry, "nvidia", wheel) for entry in sys.path for wheel in in_wheels]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders = [root / "include" for root in (*roots, Path("/usr/local/cuda"))]
    found = []
    for header in ("mma.h", "crt/mma.h"):
        holder = next((folder for folder in folders if (folder / header).is_file()), None)
        if holder is None:
            raise ToolchainError(
                f"The alias lowering needs CUDA's <{header}>: install portakern with its `nvidia` extra."
            )
        found.append(holder)
    return list(dict.fromkeys(found))


@functools.cache
def find() -> Nvrtc:
    try:
        from cuda.bindings import nvrtc

        return Nvrtc(nvrtc)
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(_MISSING) from error
