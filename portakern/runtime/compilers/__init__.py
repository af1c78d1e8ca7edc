"""Compilers turn source into a binary for a target. None of them needs that target to be present."""

from __future__ import annotations

from portakern.runtime.compilers.base import Compiler
from portakern.runtime.errors import ToolchainError
from portakern.runtime.targets import Target

__all__ = ["Compiler", "describe", "native", "offline"]


def native(target: Target) -> Compiler:
    """The compiler whose output runs on the target itself. Raises ToolchainError if it is missing."""
    # Each binding is imported on demand: a machine rarely has more than one, and they are slow to load.
    if target.vendor == "nvidia":
        from portakern.runtime.compilers import nvrtc

        return nvrtc.find()
    if target.vendor == "amd":
        from portakern.runtime.compilers import hiprtc

        return hiprtc.find()
    from portakern.runtime.compilers import cxx

    return cxx.find()


def offline(target: Target) -> Compiler:
    """A compiler that can build for a target that need not be present: its own, or clang where hipRTC cannot.

    Raises ToolchainError if there is none, or if the lowering's headers are missing.
    """
    try:
        return _able(native(target), target)
    except ToolchainError as refusal:
        if target.vendor != "amd" or target.matrix == "alias":  # rocWMMA needs the HIP headers that hipRTC holds
            raise
        from portakern.runtime.compilers import hip_clang

        try:
            return _able(hip_clang.find(), target)
        except ToolchainError as second_refusal:
            raise ToolchainError(f"{refusal} {second_refusal}") from refusal


def describe(compiler: Compiler, target: Target) -> str:
    """The compiler's identity, with that of the library that the target's lowering takes from outside it."""
    if compiler.platform == "HIP" and target.matrix == "alias":
        from portakern.runtime.compilers import rocwmma

        return f"{compiler.identity} with {rocwmma.find().identity}"
    return compiler.identity


def _able(compiler: Compiler, target: Target) -> Compiler:
    compiler.options(target)
    return compiler
