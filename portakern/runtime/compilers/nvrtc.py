"""NVRTC, through cuda-bindings. It makes cubins, because an older driver rejects a newer compiler's PTX."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from portakern.runtime import sources
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

_TORCH_MAJOR = (torch.version.cuda or "").partition(".")[0]

INSTALL_EXTRA = f"install portakern with its `{'nvidia-cu12' if _TORCH_MAJOR == '12' else 'nvidia'}` extra"


class Nvrtc(Compiler):
    platform = "CUDA"
    suffix = ".cubin"

    def __init__(self, nvrtc: Any) -> None:
        self._nvrtc = nvrtc
        _, self.major, self._minor = nvrtc.nvrtcVersion()
        self.identity = f"NVRTC {self.major}.{self._minor}"
        self.fingerprint = fingerprints.of_programs(*_loaded_libraries())  # patch releases have one version number

    def options(self, target: Target) -> list[str]:
        options = [f"-arch={self._architecture(target)}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
        if (self.major, self._minor) >= (12, 9):
            options.append("--no-cache")  # a hit in NVRTC's own cache skips ptxas, whose report is wanted
        if target.matrix == "alias":
            options += _wmma_options(self.major)
        elif (self.major, self._minor) >= (12, 4):
            options.append("--minimal")  # the same code sooner, with no textures or CUDA runtime to declare
        return options

    def _architecture(self, target: Target) -> str:
        """The target's own, or an earlier one of the same major version, whose cubins it also runs."""
        wanted, known = int(target.name[3:].rstrip("af")), self._nvrtc.nvrtcGetSupportedArchs()[1]
        if wanted in known:
            return target.name
        if compatible := [number for number in known if number // 10 == wanted // 10 and number < wanted]:
            return f"sm_{max(compatible)}"
        age = "an older" if wanted < min(known) else "a newer"
        raise ToolchainError(
            f"{self.identity} builds for sm_{min(known)} to sm_{max(known)}, and not for {target.name}: "
            f"install a build of PyTorch, and with it an NVRTC, for {age} CUDA."
        )

    def compile(self, source: str, options: list[str]) -> Binary:
        nvrtc = self._nvrtc
        # `#include "..."` looks beside the source first. With a bare name, that would be the working folder.
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(sources.KERNELS / "kernel.cpp"), 0, [], [])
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


def _loaded_libraries() -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(
            set(re.findall(r"/.*/libnvrtc\.so[.\d]*$", os.fsdecode(Path("/proc/self/maps").read_bytes()), re.M))
        )
    return []


@functools.cache
def _wmma_options(major: int) -> list[str]:
    """The digest is an option so that it becomes part of the cache key."""
    folders = _wmma_include_dirs(major)
    digest = fingerprints.of_includes("#include <mma.h>", folders)
    return [*(f"-I{folder}" for folder in folders), f"-DPK_WMMA_DIGEST=0x{digest[:12]}"]


def _wmma_include_dirs(major: int) -> list[Path]:
    """<mma.h> is spread over up to three wheels, or lies in a toolkit."""
    in_wheels = ("cuda_runtime", "cuda_nvcc") if major == 12 else (f"cu{major}",)
    roots = [Path(entry, "nvidia", wheel) for entry in sys.path for wheel in in_wheels]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders = [root / "include" for root in (*roots, Path("/usr/local/cuda"))]
    found = []
    for header in ("mma.h", "crt/mma.h"):
        holder = next((folder for folder in folders if (folder / header).is_file()), None)
        if holder is None:
            raise ToolchainError(f"The alias lowering needs CUDA's <{header}>: {INSTALL_EXTRA}.")
        found.append(holder)
    return list(dict.fromkeys(found))


def _load_torchs_nvrtc() -> None:
    """cuda-bindings takes an NVRTC that is already loaded. The driver that runs torch also runs this one's cubins."""
    name = f"libnvrtc.so.{_TORCH_MAJOR}"
    wheels = (
        Path(entry, "nvidia", wheel, "lib") for entry in sys.path for wheel in (f"cu{_TORCH_MAJOR}", "cuda_nvrtc")
    )
    with contextlib.suppress(OSError):
        try:
            ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        except OSError:
            ctypes.CDLL(next((str(folder / name) for folder in wheels if (folder / name).is_file()), name))


@functools.cache
def find() -> Nvrtc:
    if _TORCH_MAJOR:
        _load_torchs_nvrtc()
    try:
        from cuda.bindings import nvrtc

        return Nvrtc(nvrtc)
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(f"NVIDIA targets need NVRTC and cuda-bindings: {INSTALL_EXTRA}.") from error
