"""hipRTC: the copy that torch loaded, or else the one that ROCm has.

Each compilation has a process to itself. hipRTC's LLVM ends its process on a fatal error, and also on being loaded
beside another clang over the same libLLVM, such as an OpenCL driver's.
"""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path

from portakern.runtime import cache, rocm
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints, hiprtc_worker, programs, rocwmma
from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.targets import Target

OPTIONS = (
    *("-std=c++17", "-O3", "-munsafe-fp-atomics", "-fno-strict-aliasing"),
    *("-mllvm", "-inline-threshold=100000"),  # a lambda that is not inlined keeps the tiles it captures in scratch
    "-fno-access-control",  # clang 17 and 18 refuse a public alias that names a private variable template
)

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

    def __init__(self, library: Path) -> None:
        self.library, self._comgr = library, rocm.locate(rocm.COMGR, beside=library)
        self.fingerprint = fingerprints.of_programs(library, self._comgr)
        answer = cache.get_or_build(["versions and architectures", _VERSION_SOURCE, self.fingerprint], self._ask)
        self.architectures = frozenset(answer.log.split())
        hip, _, clang = answer.image.decode(errors="replace").partition(" ")
        commit = re.search(r"\b[0-9a-f]{40}\b", clang)
        self.identity = f"hipRTC {hip} (clang {clang.split()[0]}{f' {commit[0][:8]}' if commit else ''})"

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
        done = self._run(source, options)
        if done.status:
            what = "refused" if done.status == hiprtc_worker.REFUSED else f"crashed (status {done.status}) on"
            raise CompileError(f"{self.identity} {what} the kernel:\n{done.log}")
        return Binary(done.output, done.log)

    def _ask(self) -> Binary:
        """Its versions as the image, and the architectures that it knows as the log."""
        done = self._run(_VERSION_SOURCE, ["--offload-arch=gfx90a"])
        versions = done.output.partition(b"pk_versions ")[2].partition(b"\0")[0]
        if not versions:
            reason = " ".join(done.log.split()) or f"status {done.status}"
            raise ToolchainError(f"{self.library} does not work ({reason}): reinstall ROCm.")
        return Binary(versions, done.printed)

    def _run(self, source: str, options: list[str]) -> programs.Done:
        worker = [sys.executable, "-S", hiprtc_worker.__file__, str(self._comgr), str(self.library)]
        return programs.run([*worker, programs.SOURCE, programs.OUTPUT, *options], source)


@functools.cache
def find() -> Hiprtc:
    return Hiprtc(rocm.locate(rocm.HIPRTC))
