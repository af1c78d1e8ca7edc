"""A device that has kernels built for it and launches none, so that a cache can be warmed with no GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from portakern.runtime import compilers
from portakern.runtime.drivers.base import Device, Extent, Function, Geometry
from portakern.runtime.manifest import Manifest
from portakern.runtime.targets import KIB, Target


class DryDevice(Device):
    torch_device = torch.device("cpu")
    cache_bytes = 32 * KIB**2  # it orders jobs, and chooses no kernel

    def __init__(self, target: Target, compiler: compilers.Compiler, multiprocessors: int, most_threads: int) -> None:
        self.target, self.name, self._compiler = target, target.name, compiler
        self.multiprocessors, self.most_threads = multiprocessors, most_threads
        self.images: set[bytes] = set()

    def compiler(self) -> compilers.Compiler:
        return self._compiler

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        self.images.add(image)
        return _DryFunction()

    def tensor_map(self, at: int, box: tuple[int, int], extent: Extent, data: int) -> Callable[[int], object]:
        return _ignore


class _DryFunction(Function):
    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        return _ignore


def _ignore(address: int) -> None:
    """Nothing runs, so nothing is read."""
