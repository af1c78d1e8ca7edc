"""Lays a launch's parameters and tensors out in one buffer, for a device that cannot reach the host's memory.

backends/opencl/entry.h reads that layout.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from portakern.runtime.drivers.base import Extent

_ALIGNMENT = 128  # every OpenCL buffer has it, so a copy can keep its address modulo this


@dataclass
class Region:
    """A run of the host's memory, and where its copy is in the buffer."""

    address: int
    size: int
    offset: int

    def on_host(self) -> np.ndarray:
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.address))


class Staging:
    """Tensors that overlap share a region, so that they overlap on the device too."""

    def __init__(self, parameters: bytes, extents: Sequence[Extent]) -> None:
        words = np.frombuffer(parameters + bytes(-len(parameters) % 8), np.uint64)
        self.header = np.concatenate([np.zeros_like(words), words])
        self.inputs: list[Region] = []
        self.outputs: list[tuple[Region, Extent]] = []
        self.size = self.header.nbytes
        for extent in sorted(extents, key=lambda extent: words[extent.word]):
            if address := int(words[extent.word]):
                region = self._place(address, _span(extent))
                self.header[[extent.word, len(words) + extent.word]] = 1, region.offset
                if extent.writable and region.size:
                    self.outputs.append((region, extent))

    def _place(self, address: int, size: int) -> Region:
        if not self.inputs or address >= self.inputs[-1].address + self.inputs[-1].size:
            self.inputs.append(Region(address, 0, self.size + (address - self.size) % _ALIGNMENT))
        last = self.inputs[-1]
        last.size = max(last.size, address + size - last.address)
        self.size = last.offset + last.size
        return Region(address, size, last.offset + address - last.address)


def parameters_at(addresses: int, size: int) -> bytes:
    """From the address of their addresses. They lie together, from the first one's on."""
    return ctypes.string_at(ctypes.c_void_p.from_address(addresses).value or 0, size) if size else b""


def write_back(region: Region, extent: Extent, from_device: np.ndarray) -> None:
    """Writes the tensor's elements alone: what lies between them may be another thread's."""
    strides = [stride * extent.element_bytes for stride in extent.strides]
    shape = [size if stride else 1 for size, stride in zip(extent.shape, strides, strict=True)]
    element = np.dtype((np.void, extent.element_bytes))
    ours, theirs = (np.ndarray(shape, element, memory, 0, strides) for memory in (region.on_host(), from_device))
    ours[...] = theirs


def _span(extent: Extent) -> int:
    if 0 in extent.shape:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(extent.shape, extent.strides, strict=True))
    return (last + 1) * extent.element_bytes
