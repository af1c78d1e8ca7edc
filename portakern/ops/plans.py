"""What the ops share on their way to a launch: kernels by their parameters, and plans by their arguments' shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

import torch

from portakern import arguments, sources
from portakern.kernel import Kernel
from portakern.targets import KIB, Target

Plan = Callable[..., Any]

_MOST_PLANS = 4096  # a server sees ever new lengths


class Plans(dict[Hashable, Plan]):
    """Arguments that have a plan were checked when it was made."""

    def add(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[key] = plan
        return plan


@functools.cache
def kernel(name: str, **defines: Hashable) -> Kernel:
    """The kernel of that name in kernels/<name>.cpp."""
    return Kernel(sources.kernel_source(name), name, {macro.upper(): value for macro, value in defines.items()})


def layout_of(tensor: torch.Tensor) -> Hashable:
    """All that a plan may assume of a tensor."""
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % arguments.VECTOR_BYTES


def as_source(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if rings can load from it, or else a copy with its rows aligned and padded with zeros.

    A product reads each operand many times, so one copy costs less than narrow loads in its main loop would.
    """
    if arguments.is_source(tensor):
        return tensor
    cols = tensor.shape[-1]
    padded = tensor.new_zeros((*tensor.shape[:-1], round_up(cols, arguments.VECTOR_BYTES // tensor.itemsize)))
    padded[..., :cols] = tensor
    return padded


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two_from(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def pipeline_bytes(ring_bytes: int, waves: int) -> int:
    """A bound on sizeof(pk::Pipeline): the rings, each wave's scratch, and the barriers."""
    return ring_bytes + waves * 2 * KIB + KIB


class Tiling(Protocol):
    @property
    def shared_bytes(self) -> int: ...


_Tiling = TypeVar("_Tiling", bound=Tiling)


def first_that_fits(tilings: Iterable[_Tiling], target: Target) -> _Tiling:
    for tiling in tilings:
        if tiling.shared_bytes <= target.shared_limit:
            return tiling
    raise ValueError(f"no tile for this problem fits in {target.shared_limit} bytes of shared memory")
