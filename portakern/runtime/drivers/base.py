"""The protocol that every driver implements."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from portakern.runtime import compilers
from portakern.runtime.manifest import Manifest
from portakern.runtime.targets import Target


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    leaves_room: bool = False  # see Kernel.prepare


class Extent(NamedTuple):
    """A tensor argument: where its address is among the parameters, and which bytes from there on are its own."""

    word: int
    element_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]
    writable: bool

    def as_mapped(self) -> tuple[list[int], list[int]]:
        """Sizes and strides in bytes as a copy engine takes them, from the innermost dimension on.

        A broadcast dimension becomes one of size one, whose stride is never used but must be valid.
        """
        sizes, strides = [], []
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            sizes.append(size if stride else 1)
            strides.append(stride * self.element_bytes or 16)
        return sizes, strides


class Function(ABC):
    """A kernel loaded on a device."""

    @abstractmethod
    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        """Returns what queues the kernel on the current stream, given the address of its array of parameter addresses.

        Its device must then be the current one. That array and the parameters may be reused as soon as the call
        returns. Only a driver that has to copy the tensors needs their extents, which may change between launches.
        """

    def idle_counter(self) -> int | None:
        """The address of a zeroed job counter that only the current stream uses, if there is one to spare."""
        return None


class Device(ABC):
    torch_device: torch.device
    name: str
    target: Target  # all that it can do, before `pk.config` holds it back
    multiprocessors: int
    cache_bytes: int  # of the last level
    most_threads: int = 1024  # in a block

    def compiler(self) -> compilers.Compiler:
        return compilers.native(self.target)

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """Returns what does as torch.empty does here."""
        return functools.partial(torch.empty, shape, dtype=dtype, device=self.torch_device)

    @abstractmethod
    def load(self, image: bytes, name: str, manifest: Manifest) -> Function: ...

    def tensor_map(self, at: int, box: tuple[int, int], extent: Extent, data: int) -> Callable[[int], object]:
        """Writes a tensor map at that host address, for copies of `box` rows and columns.

        Returns what points it at other data. If that gives anything but zero or None, the map must be written anew.
        """
        raise NotImplementedError(f"{self.target.name} has no copy engine")
