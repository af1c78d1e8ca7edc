"""clang and LLVM's tools, which build kernels into SPIR-V for OpenCL devices."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import struct
from pathlib import Path

from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints, pauses, programs
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

_OLDEST = 22
_MISSING = (
    f"OpenCL needs clang and LLVM's opt, {_OLDEST} or later: install clang-{_OLDEST} and llvm-{_OLDEST}, "
    "or name that clang in PORTAKERN_CLANG."
)
_MANIFEST = re.compile(r"^@pk_manifest = .*$", re.M)
# What keeps the helpers alive, and hints to LLVM's optimiser that no driver needs.
_HINTS = re.compile(r"^(@llvm\.(compiler\.)?used = |.* call .*@llvm\.(lifetime|experimental\.noalias|assume)).*$", re.M)
_TOO_LARGE = re.compile(r"error: .*: (\w+) needs more shared memory than there is")  # PK_KERNEL's assertion
_COPY = re.compile(r"call void @llvm\.mem(?:cpy|move)\..*")
_ALIGNMENT = re.compile(r"\balign (\d+)")
_LENGTH = struct.Struct("<I")


class Spirv(Compiler):
    """Its image is the module's length, the module, and the manifest, which SPIR-V would not keep in one piece."""

    platform = "OPENCL"
    suffix = ".spv"

    def __init__(self, clang: str, sub_groups: bool) -> None:
        self._clang, self._sub_groups = clang, sub_groups
        self._opt = shutil.which("opt", path=Path(clang).resolve().parent) or ""
        version = programs.ask(clang, "--version")
        major = re.search(r"clang version (\d+)", version)
        if not major or int(major[1]) < _OLDEST or not self._opt:
            raise ToolchainError(_MISSING)
        self.identity = version.partition("\n")[0]
        self.fingerprint = fingerprints.of_programs(clang, self._opt)

    def options(self, target: Target) -> list[str]:
        return [
            *("-x", "hip", "--offload=spirv64", "--offload-device-only", "-nogpuinc", "-nogpulib", "-std=c++17", "-w"),
            *("-O1", "-fno-strict-aliasing", "-fno-unroll-loops", "-ffp-contract=off", "-fsigned-char"),
            *("-mllvm", "-inline-threshold=1000000"),  # lambdas too, as on the other GPUs
            *(() if self._sub_groups else ("-DPK_SOFTWARE_WAVES=1",)),
            f"-DPK_REWRITER={_rewriter_digest()}",
        ]

    def compile(self, source: str, options: list[str]) -> Binary:
        module = self._run([self._clang, *options, "-emit-llvm", "-S"], source).decode()
        manifest, module = _manifest(module), _with_constant_formats(module)
        module = self._run_passes("internalize,globaldce", _HINTS.sub("", module), keep="pk_entry,pk_next_turn")
        if self._sub_groups:
            wave_size = next(option for option in options if option.startswith("-DPK_WAVE_SIZE=")).partition("=")[2]
            module = re.sub(r"(@pk_entry\(.*)\{\n", rf"\1!intel_reqd_sub_group_size !{{i32 {wave_size}}} {{\n", module)
        else:
            module = pauses.lower(module, self._run_passes)
            module = self._run_passes("internalize,globaldce", _HINTS.sub("", module))
        if "@llvm.memmove" in module:  # LLVM would write it as a plain copy, whose ends must not overlap
            module = self._run_passes("pre-isel-intrinsic-lowering", module, "-mem-intrinsic-expand-size=0")
        module = _COPY.sub(_with_one_alignment, module)
        version = "1.3" if self._sub_groups else "1.2"  # shuffles came with 1.3
        code = self._run([self._clang, f"--target=spirv64v{version}", "-O0", "-w", "-c", "-x", "ir"], module)
        return Binary(_LENGTH.pack(len(code)) + code + manifest, "")

    def _run_passes(self, passes: str, module: str, *options: str, keep: str = "pk_entry") -> str:
        command = [self._opt, "-S", f"-passes={passes}", f"-internalize-public-api-list={keep}", *options]
        return self._run(command, module).decode()

    def _run(self, command: list[str], text: str) -> bytes:
        done = programs.run([*command, programs.SOURCE, "-o", programs.OUTPUT], text)
        if too_large := _TOO_LARGE.search(done.log):
            raise NotImplementedError(f"{too_large[1]} needs more local memory than this OpenCL device has")
        if done.status:
            raise CompileError(f"{self.identity} refused the kernel:\n{done.log}")
        return done.output


@functools.cache
def _rewriter_digest() -> str:
    """This file and pauses.py shape the binary, so the cache's key must change with them."""
    return hashlib.sha256(Path(__file__).read_bytes() + Path(pauses.__file__).read_bytes()).hexdigest()[:16]


def _with_constant_formats(module: str) -> str:
    """HIP puts printf's formats in global memory, whatever they ask for, and SPIR-V has no cast from there."""
    module = re.sub(r"addrspacecast \(ptr addrspace\(1\) (@\S*pk_format\S*) to ptr addrspace\(2\)\)", r"\1", module)
    return re.sub(r"^(@\S*pk_format\S* = .*?)addrspace\(1\)", r"\1addrspace(2)", module, flags=re.M)


def _with_one_alignment(copy: re.Match[str]) -> str:
    """Before 1.4 a copy in SPIR-V has one alignment for both ends, and LLVM writes the destination's."""
    given = [int(number) for number in _ALIGNMENT.findall(copy[0])]
    return _ALIGNMENT.sub(f"align {min(given) if len(given) == 2 else 1}", copy[0])


def _manifest(module: str) -> bytes:
    line = _MANIFEST.search(module)
    numbers = [int(number) for number in re.findall(r"i32 (-?\d+)", line[0] if line else "")]
    return struct.pack(f"<{len(numbers)}i", *numbers)


def module_of(image: bytes) -> bytes:
    """The SPIR-V alone."""
    return image[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(image)[0]]


@functools.cache
def find(sub_groups: bool) -> Spirv:
    """`sub_groups` says whether waves are the device's sub-groups, or made in software."""
    named = os.environ.get("PORTAKERN_CLANG")
    for name in (named,) if named else (f"clang-{_OLDEST}", "clang"):
        if path := shutil.which(name):
            return Spirv(path, sub_groups)
    raise ToolchainError(_MISSING)
