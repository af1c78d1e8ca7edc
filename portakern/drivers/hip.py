"""AMD GPUs, through the HIP runtime. ROCm builds of torch call them `cuda` devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from portakern import targets
from portakern.drivers.base import Device, Function, Geometry
from portakern.errors import DeviceError, ToolchainError
from portakern.manifest import Manifest


@functools.cache
def _api() -> Any:
    try:
        from hip import hip

        hip.hipRuntimeGetVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError("AMD GPUs need ROCm and hip-python: install ROCm and portakern's `amd` extra.") from error
    return hip


def _checked(doing: str, returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise DeviceError(f"HIP could not {doing}: {returned[0].name}")
    return returned[-1]


def device_count() -> int:
    _api()
    if not torch.version.hip:
        raise ToolchainError("This build of PyTorch cannot use AMD GPUs: install a ROCm build.")
    return torch.cuda.device_count()


class HipDevice(Device):
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.torch_device = torch.device("cuda", index)
        self.name = properties.name
        self.multiprocessors = properties.multi_processor_count
        self.cache_bytes = properties.L2_cache_size
        self.target = targets.find(properties.gcnArchName)

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        return HipFunction(self, image, name)


class HipFunction(Function):
    def __init__(self, device: HipDevice, image: bytes, name: str) -> None:
        self._index, self._name, self._image = device.index, name, image
        with torch.cuda.device(device.index):
            module = _checked(f"load {name}", _api().hipModuleLoadData(image))
            self._handle = _checked(f"find {name}", _api().hipModuleGetFunction(module, name.encode()))

    def launcher(self, geometry: Geometry) -> Callable[[int], None]:
        sizes = (*geometry.grid, *geometry.block, geometry.shared_bytes)
        start = functools.partial(_api().hipModuleLaunchKernel, self._handle, *sizes)

        def launch(parameters: int) -> None:
            with torch.cuda.device(self._index):
                _checked(
                    f"launch {self._name}", start(torch._C._cuda_getCurrentRawStream(self._index), parameters, None)
                )

        return launch
