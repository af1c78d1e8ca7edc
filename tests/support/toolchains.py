"""A test that needs a missing toolchain is skipped, or fails if PORTAKERN_REQUIRE_TOOLCHAINS=1."""

import os

import pytest

from portakern.inspection import amd, nvidia
from portakern.runtime import compilers, targets
from portakern.runtime.compilers import hiprtc, rocwmma
from portakern.runtime.errors import ToolchainError


def missing(reason):
    if os.environ.get("PORTAKERN_REQUIRE_TOOLCHAINS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(find, *args):
    try:
        return find(*args)
    except ToolchainError as error:
        reason = str(error)
    missing(reason)


def require_module(name):
    try:
        return __import__(name)
    except ImportError:
        reason = f"{name} is not installed"
    missing(reason)


def require_inspection(name):
    """The target, if its vendor's compiler and a disassembler are both here."""
    target = targets.find(name)
    if target.vendor == "amd":
        require(hiprtc.find)  # clang stands in only for the targets that hipRTC lacks
        require_module("elftools")
        require_module("msgpack")
    require(compilers.offline, target)
    if not any((amd if target.vendor == "amd" else nvidia).disassemblers()):
        missing(f"no disassembler for {name} was found")
    return target


def require_rocwmma():
    """Never a failure: no package registry has these headers."""
    try:
        return rocwmma.find()
    except ToolchainError as error:
        pytest.skip(str(error))
