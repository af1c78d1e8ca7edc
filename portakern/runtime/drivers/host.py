"""The CPU, running a target's lowering with a fiber for each lane."""

from __future__ import annotations

import ctypes
import functools
import platform
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from portakern.runtime import compilers, sources, targets
from portakern.runtime.drivers import shared_objects
from portakern.runtime.drivers.base import Device, Extent, Function, Geometry
from portakern.runtime.errors import DeviceError
from portakern.runtime.manifest import Manifest

_GRID = struct.Struct("3i3i4iIi")  # pk::host::Grid
_TENSOR_MAP = struct.Struct("Q5q5q3i")  # pk::isa::TensorMapModel
_NOWHERE = 0xFFFF_C000_0000_0000  # far inside the kernel's half of the addresses
_ALIGNMENT = 64  # a tensor map's
_MOST_WORKERS = 16  # each maps a stack for every lane of a block, and a process may have only so many mappings


@functools.cache
def runtime() -> Any:
    """What runs a grid. It is compiled on first use, as a kernel is."""
    source = (sources.BACKENDS / "host" / "runtime.cpp").read_text(encoding="utf-8")
    library = shared_objects.load(compilers.native(targets.HOST).build(source, targets.HOST).image)
    library.pk_launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int]
    return library


class HostDevice(Device):
    torch_device = torch.device("cpu")
    # Few and small, so that small problems already reuse persistent blocks and span several cache sections.
    multiprocessors = 2
    cache_bytes = 256 * targets.KIB

    def __init__(self, target: targets.Target, shuffle_seed: int = 0) -> None:
        self.target, self.shuffle_seed = target, shuffle_seed
        self.name = f"{platform.machine()} CPU" + (f" emulating {target.name}" if target != targets.HOST else "")

    def compiler(self) -> compilers.Compiler:
        return compilers.native(targets.HOST)

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        return HostFunction(self, image, name, manifest)

    def tensor_map(self, at: int, box: tuple[int, int], extent: Extent, data: int) -> Callable[[int], object]:
        (sizes, strides), unused = extent.as_mapped(), (0,) * (5 - len(extent.shape))
        fields = (data, *sizes, *unused, *strides, *unused, extent.element_bytes, box[1], box[0])
        ctypes.memmove(at, _TENSOR_MAP.pack(*fields), _TENSOR_MAP.size)
        return functools.partial(setattr, ctypes.c_uint64.from_address(at), "value")


class HostFunction(Function):
    def __init__(self, device: HostDevice, image: bytes, name: str, manifest: Manifest) -> None:
        self._device, self._name, self._manifest = device, name, manifest
        library = shared_objects.load(image)
        self._entry = ctypes.addressof(ctypes.c_char.in_dll(library, "pk_host_entry"))
        clustered = hasattr(library, "pk_cluster_blocks")
        self._cluster = ctypes.c_int.in_dll(library, "pk_cluster_blocks").value if clustered else 1

    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        device, run = self._device, runtime().pk_launch
        fixed = (*geometry.grid, *geometry.block, device.target.wave_size, geometry.shared_bytes)
        blocks = geometry.grid[0] * geometry.grid[1] * geometry.grid[2]
        if self._cluster > 1 and (blocks % self._cluster or blocks != geometry.grid[0]):
            raise ValueError(f"grid must be one multiple of {self._name}'s {self._cluster} blocks, got {geometry.grid}")

        needs_rehearsal = self._manifest.starts_early

        def launch(parameters: int) -> None:
            nonlocal needs_rehearsal
            if needs_rehearsal:
                rehearse(ctypes.c_void_p.from_address(parameters).value or 0)
                needs_rehearsal = False
            start(
                parameters, self._cluster if self._cluster > 1 else min(torch.get_num_threads(), blocks, _MOST_WORKERS)
            )

        def rehearse(arguments: int) -> None:
            """Runs up to the wait for earlier kernels, with tensors that cannot be touched."""
            size = self._manifest.size
            memory = ctypes.create_string_buffer(size + _ALIGNMENT)
            copy = ctypes.c_void_p(ctypes.addressof(memory) + -ctypes.addressof(memory) % _ALIGNMENT)
            ctypes.memmove(copy, arguments, size)
            for extent in extents:
                ctypes.c_uint64.from_address((copy.value or 0) + 8 * extent.word).value = _NOWHERE
            start(ctypes.addressof(copy), 1, rehearses=True)

        def start(parameters: int, workers: int, rehearses: bool = False) -> None:
            grid = _GRID.pack(*fixed, workers, self._cluster, device.shuffle_seed % 2**32, rehearses)
            message = ctypes.create_string_buffer(256)
            if run(self._entry, grid, parameters, message, len(message)):
                raise DeviceError(f"{self._name} failed on the {device.name}: {message.value.decode()}")

        return launch
