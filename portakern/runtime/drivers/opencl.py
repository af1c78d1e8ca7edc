"""OpenCL devices, through pyopencl. They run CPU tensors, which each launch copies in and out."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from portakern.runtime import compilers, targets
from portakern.runtime.compilers import spirv
from portakern.runtime.drivers import staging
from portakern.runtime.drivers.base import Device, Extent, Function, Geometry
from portakern.runtime.errors import DeviceError, ToolchainError
from portakern.runtime.manifest import Manifest

_WAVE_SIZES = (32, 16, 64)  # that the plain Atom takes, the best tested first
_SHARED_ALIGNMENT = 1024  # pk::opencl::shared_alignment
# Local memory that backends/opencl takes: the room to align in, a few words, and software waves' shuffles.
_RESERVED, _RESERVED_FOR_SHUFFLES = _SHARED_ALIGNMENT + 256, 4 * targets.KIB
_SUB_GROUP_SIZES = 0x4108  # CL_DEVICE_SUB_GROUP_SIZES_INTEL, which pyopencl has no name for


@functools.cache
def _api() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise ToolchainError("OpenCL needs pyopencl: install portakern with its `opencl` extra.") from error
    return pyopencl


@functools.cache
def _devices() -> list[Any]:
    """In the order of the platforms, and of each one's devices."""
    api, found = _api(), []
    with suppress(api.Error):  # how OpenCL says that there are none
        for platform in api.get_platforms():
            with suppress(api.Error):
                found += platform.get_devices()
    if not found:
        raise ToolchainError("No OpenCL device was found: install your GPU's OpenCL driver, or PoCL for the CPU.")
    return found


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except _api().Error as error:
        raise DeviceError(f"OpenCL could not {what}: {error}") from None


def device_count() -> int:
    return len(_devices())


def is_cpu(handle: Any) -> bool:
    return bool(handle.type & _api().device_type.CPU)


def _spirv_version(handle: Any) -> tuple[int, ...]:
    """The newest that the device takes; empty if it takes none."""
    try:
        names = handle.il_version
    except (_api().Error, AttributeError):
        return ()
    return max((tuple(map(int, version)) for version in re.findall(r"SPIR-V_(\d+)\.(\d+)", names)), default=())


def _sub_group_sizes(handle: Any) -> list[int]:
    """The sizes that a kernel may ask for, if the device's sub-groups can shuffle."""
    needed = {"cl_intel_required_subgroup_size", "cl_khr_subgroup_shuffle"}
    if not needed <= set(handle.extensions.split()) or _spirv_version(handle) < (1, 3):
        return []
    if handle.platform.name == "Portable Computing Language" and is_cpu(handle):
        return list(_WAVE_SIZES)  # it makes any size, and does not answer the query
    try:
        query = ctypes.CDLL(_api()._cl.__file__).clGetDeviceInfo  # from the loader that pyopencl is linked to
    except (OSError, AttributeError):
        return []
    query.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p]
    sizes = (ctypes.c_size_t * 64)()
    failed = query(handle.int_ptr, _SUB_GROUP_SIZES, ctypes.sizeof(sizes), sizes, None)
    return [] if failed else [size for size in sizes if size]


def _sub_group_size(handle: Any) -> int | None:
    """The size of the sub-groups that serve as waves, or None for software waves."""
    asked = os.environ.get("PORTAKERN_OPENCL_WAVES") or "auto"
    if asked not in ("auto", "sub_groups", "software"):
        raise ValueError(f"PORTAKERN_OPENCL_WAVES must be auto, sub_groups or software, got {asked!r}")
    # Every driver that was tried gave wrong results at sub-group barriers, once waves took different paths.
    if asked != "sub_groups":
        return None
    offered = _sub_group_sizes(handle)
    size = next((size for size in _WAVE_SIZES if size in offered), None)
    if size is None:
        raise DeviceError(f"{handle.name} has no sub-groups of 16, 32 or 64 lanes: unset PORTAKERN_OPENCL_WAVES.")
    return size


class OpenclDevice(Device):
    torch_device = torch.device("cpu")

    def __init__(self, index: int) -> None:
        if not 0 <= index < device_count():
            known = ", ".join(f"{number} ({handle.name.strip()})" for number, handle in enumerate(_devices()))
            raise ValueError(f"opencl must be the number of an OpenCL device, got {index}; there are: {known}")
        self.index, self.handle = index, _devices()[index]
        with _doing("describe the device"):
            self.name = self.handle.name.strip()
            self.multiprocessors = self.handle.max_compute_units
            self.cache_bytes = self.handle.global_mem_cache_size
            self.most_threads = min(Device.most_threads, self.handle.max_work_group_size)
            sub_group_size = _sub_group_size(self.handle)
            self.uses_sub_groups = sub_group_size is not None
            room = self.handle.local_mem_size - _RESERVED - (0 if self.uses_sub_groups else _RESERVED_FOR_SHUFFLES)
        self.target = targets.Target("opencl", "opencl", sub_group_size or _WAVE_SIZES[0], "plain", "plain", room)

    @functools.cached_property
    def context(self) -> Any:
        with _doing("open the device"):
            return _api().Context([self.handle])

    def compiler(self) -> compilers.Compiler:
        if _spirv_version(self.handle) < (1, 2) or self.handle.address_bits != 64:
            raise ToolchainError(f"The OpenCL driver of {self.name} takes no 64-bit SPIR-V 1.2: install one that does.")
        return spirv.find(self.uses_sub_groups)

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        return OpenclFunction(self, image, name, manifest)


class OpenclFunction(Function):
    def __init__(self, device: OpenclDevice, image: bytes, name: str, manifest: Manifest) -> None:
        api = _api()
        self._device, self._name, self._manifest, self._context = device, name, manifest, device.context
        self._lock = threading.Lock()  # a kernel object holds its arguments
        with _doing(f"load {name}"), warnings.catch_warnings():
            warnings.simplefilter("ignore", api.CompilerWarning)  # any line in the build log
            self._kernel = api.Kernel(api.Program(self._context, spirv.module_of(image)).build(), "pk_entry")
            self._queue = api.CommandQueue(self._context)
            info = api.kernel_work_group_info
            self._most_threads = self._kernel.get_work_group_info(info.WORK_GROUP_SIZE, device.handle)
            self._static_bytes = self._kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device.handle)

    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        self._check_limits(geometry)

        def launch(parameters: int) -> None:
            with _doing(f"run {self._name}"):
                self._run(geometry, staging.Staging(staging.parameters_at(parameters, self._manifest.size), extents))

        return launch

    def _check_limits(self, geometry: Geometry) -> None:
        handle, where = self._device.handle, f"{self._name} on {self._device.name}"
        if math.prod(geometry.block) > self._most_threads:
            raise NotImplementedError(f"{where} takes at most {self._most_threads} threads, not {geometry.block}")
        if any(size > most for size, most in zip(geometry.block, handle.max_work_item_sizes, strict=False)):
            raise NotImplementedError(f"{where} takes blocks up to {handle.max_work_item_sizes}, not {geometry.block}")
        needed = self._static_bytes + geometry.shared_bytes + _SHARED_ALIGNMENT
        if needed > handle.local_mem_size:
            raise NotImplementedError(f"{where} needs {needed} bytes of local memory, of {handle.local_mem_size}")

    def _run(self, geometry: Geometry, staged: staging.Staging) -> None:
        api, queue, most = _api(), self._queue, self._device.handle.max_mem_alloc_size
        if staged.size > most:
            raise NotImplementedError(
                f"the tensors of {self._name} span {staged.size} bytes, and a buffer on {self._device.name} has {most}"
            )
        buffer = api.Buffer(self._context, api.mem_flags.READ_WRITE, staged.size + 1)  # never empty
        api.enqueue_copy(queue, buffer, staged.header)
        for region in staged.inputs:
            if region.size:
                api.enqueue_copy(queue, buffer, region.on_host(), dst_offset=region.offset)
        threads = [blocks * size for blocks, size in zip(geometry.grid, geometry.block, strict=True)]
        with self._lock:
            self._kernel.set_arg(0, buffer)
            self._kernel.set_arg(1, api.LocalMemory(geometry.shared_bytes + _SHARED_ALIGNMENT))
            done = api.enqueue_nd_range_kernel(queue, self._kernel, threads, geometry.block)
        done.wait()
        for region, extent in staged.outputs:
            from_device = np.empty(region.size, np.uint8)
            api.enqueue_copy(queue, from_device, buffer, src_offset=region.offset)
            staging.write_back(region, extent, from_device)
