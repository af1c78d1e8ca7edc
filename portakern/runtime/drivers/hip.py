"""AMD GPUs, through the HIP runtime. ROCm builds of torch call them `cuda` devices."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from portakern.runtime import targets, torch_internals
from portakern.runtime.drivers import hip_binding
from portakern.runtime.drivers.base import Extent, Function, Geometry
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.errors import DeviceError, ToolchainError
from portakern.runtime.manifest import Manifest

_MOST_THREADS_ALONG_AXIS = 2**32 - 1  # a dispatch counts threads, not blocks, in 32 bits
_CAPTURE_MODE_RELAXED = 2
_MODULE_VERSION = Path("/sys/module/amdgpu/version")

_images: list[bytes] = []  # the runtime may go on reading a module's image


def _api() -> Any:
    return hip_binding.runtime()[0]


def _checked(doing: str, returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        _api().hipGetLastError()  # or torch would blame its own next launch
        raise DeviceError(f"HIP could not {doing}: {_api().hipGetErrorString(returned[0])[1]} ({returned[0].name})")
    return returned[-1]


def device_count() -> int:
    if not torch.version.hip:
        raise ToolchainError("This build of PyTorch cannot use AMD GPUs: install a ROCm build.")
    _api()
    if not (count := torch.cuda.device_count()):
        raise ToolchainError("The HIP runtime found no GPU: check rocminfo, and that you may open /dev/kfd.")
    return count


class HipDevice(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.target = targets.for_amd_gpu(self.properties.gcnArchName, self.properties.warp_size)

    @property
    def driver(self) -> str:
        """amdgpu has a version of its own only where it did not come with Linux."""
        runtime = _checked("tell its version", _api().hipRuntimeGetVersion())
        module = f"amdgpu {_MODULE_VERSION.read_text().strip()} on " if _MODULE_VERSION.is_file() else ""
        return f"HIP {runtime // 10**7}.{runtime // 10**5 % 100}.{runtime % 10**5}, {module}Linux {platform.release()}"

    @contextmanager
    def selected(self) -> Iterator[None]:
        api = _api()
        before = _checked("tell the current device", api.hipGetDevice())
        _checked("switch device", api.hipSetDevice(self.index))
        try:
            yield
        finally:
            api.hipSetDevice(before)

    @contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        exchange = hip_binding.runtime()[1].hipThreadExchangeStreamCaptureMode  # hip-python's cannot be given a mode
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        _checked("step outside a capture", (_api().hipError_t(exchange(ctypes.byref(mode))),))
        try:
            yield
        finally:
            exchange(ctypes.byref(mode))

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        with self.selected(), self.relaxed_capture():
            return HipFunction(self, image, name)


class HipFunction(Function):
    def __init__(self, device: HipDevice, image: bytes, name: str) -> None:
        self._device, self._name = device, name
        module = _checked(f"load {name} for {device.target.name}", _api().hipModuleLoadData(image))
        _images.append(image)
        self._handle = _checked(f"find {name}", _api().hipModuleGetFunction(module, name.encode()))

    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        api, device = _api(), self._device
        # HIP does not check this while a graph is captured.
        if any(
            blocks * size > _MOST_THREADS_ALONG_AXIS for blocks, size in zip(geometry.grid, geometry.block, strict=True)
        ):
            raise ValueError(
                f"grid times block must be under 2**32 along each axis on an AMD GPU, "
                f"got grid {geometry.grid} and block {geometry.block} for {self._name}"
            )
        start = functools.partial(
            api.hipModuleLaunchKernel, self._handle, *geometry.grid, *geometry.block, geometry.shared_bytes
        )
        current_stream, index, doing = torch_internals.stream_getter(), device.index, f"launch {self._name}"

        def launch(parameters: int) -> None:
            returned = start(current_stream(index), parameters, None)
            if returned[0]:
                _checked(doing, returned)

        return launch
