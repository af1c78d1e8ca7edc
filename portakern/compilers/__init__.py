"""Compilers turn source into a binary for a target. None of them needs that target to be present."""

from __future__ import annotations

from portakern.compilers.base import Compiler
from portakern.targets import Target

__all__ = ["Compiler", "native"]


def native(target: Target) -> Compiler:
    """The compiler whose output runs on the target itself. Raises ToolchainError if it is missing."""
    # Each binding is imported on demand: a machine rarely has more than one, and they are slow to load.
    if target.vendor == "nvidia":
        from portakern.compilers import nvrtc

        return nvrtc.find()
    if target.vendor == "amd":
        from portakern.compilers import hiprtc

        return hiprtc.find()
    from portakern.compilers import cxx

    return cxx.find()
