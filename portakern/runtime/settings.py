"""`pk.config` and the environment variables that give its defaults."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from portakern.runtime import cache, targets
from portakern.runtime.drivers.base import Device

LOWERINGS = ("auto", "alias", "mma", "mma_tma")
LEAST_SHARED_LIMIT = 48 * targets.KIB


@dataclass(eq=False)
class TileSearch:
    """Makes one kind of kernel take its candidate with that number, and learns what the candidates are."""

    kind: str
    number: int = 0  # 0 is the rule's own choice
    decision: str = ""
    candidates: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class KernelLog:
    """Learns each kernel that is prepared for a launch, with its site."""

    kernels: dict[tuple[Any, Any], None] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    lowering: str = "auto"
    async_copy: bool = True
    shared_limit: int | None = None
    emulate: str = "host"
    opencl: int | None = None  # takes the place of `emulate`
    simulator: Path | None = None  # a checkout of tinygrad, to run `emulate`'s machine code in place of the host
    device: Device | None = None  # serves CPU tensors in place of all those, to warm the cache
    shuffle_lanes: int = 0
    search: TileSearch | None = None
    log: KernelLog | None = None
    allocate: Callable[..., torch.Tensor] = torch.empty  # the suite puts guards round the ops' results


class Scope:
    """One set of settings. There is one object for each, so that it is a cheap dictionary key."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings


_scope_for = functools.cache(Scope)
_active: ContextVar[Scope | None] = ContextVar("portakern_scope", default=None)


def current() -> Scope:
    return _active.get() or from_environment()


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    token = _active.set(_scope_for(replace(current().settings, **changes)))
    try:
        yield
    finally:
        _active.reset(token)


def call_in(scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _active.set(scope)
    try:
        return function(*arguments)
    finally:
        _active.reset(token)


def config(
    *,
    lowering: str | None = None,
    async_copy: bool | None = None,
    shared_limit: int | None = None,
    emulate: str | None = None,
    opencl: int | None = None,
    shuffle_lanes: int | None = None,
) -> AbstractContextManager[None]:
    """Changes how kernels are lowered, inside a `with` block and on this thread. What is left out stays as it is.

    Args:
        lowering: "auto"; "alias" for the vendor's wmma library; "mma" for no Hopper-only instructions;
            "mma_tma" for Hopper's copy engine and clusters without its matrix instruction.
        async_copy: False makes a GPU behave as one without asynchronous copies.
        shared_limit: the most bytes of shared memory that a block may use; at least 49152.
        emulate: a target whose lowering runs on the host for CPU tensors; "host" for none.
        opencl: the OpenCL device that runs CPU tensors, by its number. Of this and `emulate`, the innermost wins.
        shuffle_lanes: a seed for running the host's lanes in a random order; 0 for wave by wave.
    """
    if emulate is not None and opencl is not None:
        raise ValueError("emulate and opencl both say where CPU tensors run: give one of them")
    changes: dict[str, Any] = {}
    if lowering is not None:
        changes["lowering"] = _lowering("lowering", lowering)
    if async_copy is not None:
        if async_copy not in (True, False):
            raise TypeError(f"async_copy must be True or False, got {async_copy!r}")
        changes["async_copy"] = bool(async_copy)
    if shared_limit is not None:
        changes["shared_limit"] = _integer("shared_limit", shared_limit, LEAST_SHARED_LIMIT)
    if emulate is not None:
        changes.update(emulate=_target("emulate", emulate), opencl=None, simulator=None, device=None)
    if opencl is not None:
        if isinstance(opencl, bool):  # True would be the second device, and False the first
            raise TypeError(f"opencl must be a device's number, got {opencl}")
        changes.update(emulate="host", opencl=_integer("opencl", opencl, 0), simulator=None, device=None)
    if shuffle_lanes is not None:
        changes["shuffle_lanes"] = _integer("shuffle_lanes", shuffle_lanes, 0)
    return override(**changes)


@functools.cache
def from_environment() -> Scope:
    lowering = _lowering("PORTAKERN_LOWERING", os.environ.get("PORTAKERN_LOWERING") or "auto")
    emulate = _target("PORTAKERN_EMULATE", os.environ.get("PORTAKERN_EMULATE") or "host")
    opencl = os.environ.get("PORTAKERN_OPENCL", "").strip()
    if opencl and not opencl.isdecimal():
        raise ValueError(f"PORTAKERN_OPENCL must be a device's number, got {opencl!r}")
    if opencl and emulate != "host":
        raise ValueError("PORTAKERN_EMULATE and PORTAKERN_OPENCL both say where CPU tensors run: set one of them")
    cache.limit_bytes()  # a wrong value is told with the others
    return _scope_for(Settings(lowering=lowering, emulate=emulate, opencl=int(opencl) if opencl else None))


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def allows_tf32() -> bool:
    """Whether torch's own setting lets fp32 products use TF32."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from torch 2.9 on, the older switch may refuse to be read
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def _lowering(name: str, value: object) -> str:
    if not isinstance(value, str) or value.strip().lower() not in LOWERINGS:
        raise ValueError(f"{name} must be one of {', '.join(LOWERINGS)}, got {value!r}")
    return value.strip().lower()


def _target(name: str, value: str) -> str:
    try:
        return targets.find(value).name
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _integer(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number
