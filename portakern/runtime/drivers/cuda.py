"""NVIDIA GPUs, through the CUDA driver API."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from portakern.runtime import targets, torch_internals
from portakern.runtime.compilers import Compiler, nvrtc
from portakern.runtime.drivers.base import Extent, Function, Geometry
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.errors import DeviceError, ToolchainError
from portakern.runtime.manifest import Manifest

_JOB_COUNTERS = 256  # the length of pk_job_counters in backends/nvidia/platform.h
_TENSOR_MAP_DRIVER = 12000
_MOST_STREAMS = 64  # for which one launch keeps its description
_EARLY_LAUNCH_MAJOR = 9
_EARLY_LAUNCH_DRIVER = 12030  # the first whose graphs can hold an early launch

if torch.version.cuda:
    # Importing the bindings takes many times as long as loading a cached kernel, so no first call waits for it.
    with suppress(ImportError):
        importlib.import_module("cuda.bindings.driver")
        importlib.import_module("cuda.bindings.nvrtc")


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ToolchainError(f"NVIDIA GPUs need cuda-bindings: {nvrtc.INSTALL_EXTRA}.") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise ToolchainError("No NVIDIA driver was found: install the one for your GPU.") from error
    if status:
        raise ToolchainError(f"The NVIDIA driver found no usable GPU ({status.name}): check nvidia-smi.")
    return driver


def _checked(doing: str, returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        reason = _api().cuGetErrorString(returned[0])[1].decode()
        raise DeviceError(f"CUDA could not {doing}: {reason} ({returned[0].name})")
    return returned[-1]


def device_count() -> int:
    _api()
    if not torch.version.cuda:
        raise ToolchainError("This build of PyTorch cannot use NVIDIA GPUs: install a CUDA build.")
    if not (count := torch.cuda.device_count()):
        raise ToolchainError(
            "PyTorch sees no NVIDIA GPU: check CUDA_VISIBLE_DEVICES, and that the driver is new enough."
        )
    return count


class CudaDevice(Gpu):
    def __init__(self, index: int) -> None:
        api = _api()
        super().__init__(index)
        self._handle = _checked("open the device", api.cuDeviceGet(index))
        limit = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        shared_limit = _checked("describe the device", api.cuDeviceGetAttribute(limit, self._handle))
        self.target = targets.for_nvidia_gpu(self.properties.major, self.properties.minor, shared_limit)
        self.is_lasting = functools.lru_cache(_MOST_STREAMS)(self._is_lasting)

    def _is_lasting(self, handle: int) -> bool:
        """Whether the current stream, which has this handle, is one of torch's own. Those are never destroyed.

        Another library's may be destroyed with work still queued. An early launch on it may then never end, and the
        next new stream gets the same handle at once. The per-thread stream has one handle in all threads.
        """
        return handle == 0 or torch.cuda.current_stream(self.index).stream_id != handle

    @property
    def driver(self) -> str:
        version = _checked("tell its version", _api().cuDriverGetVersion())
        return f"CUDA {version // 1000}.{version % 1000 // 10}"

    def compiler(self) -> Compiler:
        compiler = nvrtc.find()
        driver_major = _checked("tell its version", _api().cuDriverGetVersion()) // 1000
        if compiler.major > driver_major:
            raise ToolchainError(
                f"A driver for CUDA {driver_major} cannot run what {compiler.identity} builds: "
                f"update the driver, or {nvrtc.INSTALL_EXTRA}."
            )
        return compiler

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which torch and CuPy use too."""
        return _checked("open the device", _api().cuDevicePrimaryCtxRetain(self._handle))

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked("switch device", _api().cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            _api().cuCtxPopCurrent()

    @contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        api = _api()
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            before = _checked("step outside a capture", api.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                api.cuThreadExchangeStreamCaptureMode(before)

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        with self.current():
            return CudaFunction(self, image, name, manifest.starts_early)

    def tensor_map(self, at: int, box: tuple[int, int], extent: Extent, data: int) -> Callable[[int], object]:
        (encode, move), (sizes, strides) = _tensor_map_functions(), extent.as_mapped()
        kind, rest = _box_arguments(extent.element_bytes, *box, sizes[0] * extent.element_bytes <= 128)
        layout = array.array("Q", sizes).tobytes(), array.array("Q", strides[1:]).tobytes()
        if encode(at, kind, len(sizes), data, *layout, *rest):  # this thread may have no context yet
            with self.current():
                _checked(f"describe {extent}", (_api().CUresult(encode(at, kind, len(sizes), data, *layout, *rest)),))
        return functools.partial(move, at)


@functools.cache
def _tensor_map_functions() -> tuple[Callable[..., int], Callable[..., int]]:
    """cuda-bindings would wrap each size in an object of its own, which takes longer than a launch."""
    number, pointer = ctypes.c_int, ctypes.c_void_p

    def function(name: bytes, *parameters: Any) -> Callable[..., int]:
        address = _checked(f"find {name.decode()}", _api().cuGetProcAddress(name, _TENSOR_MAP_DRIVER, 0)[:2])
        return ctypes.PYFUNCTYPE(number, *parameters)(int(address))

    encode = function(b"cuTensorMapEncodeTiled", pointer, number, number, *[pointer] * 5, *[number] * 4)
    return encode, function(b"cuTensorMapReplaceAddress", pointer, pointer)


@functools.cache
def _box_arguments(element_bytes: int, rows: int, cols: int, has_short_rows: bool) -> tuple[int, tuple[Any, ...]]:
    """Those of cuTensorMapEncodeTiled that few tensors change: the type; and the box, its steps and four modes."""
    api, row_bytes = _api(), cols * element_bytes
    swizzle = "NONE" if rows % 8 or row_bytes > 128 else f"{row_bytes}B"  # of 8 short rows at a time
    fetched = 256 if has_short_rows else 128  # beside a short row lies the next head's, which is soon wanted too
    modes = (
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched}B"),
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    kind = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * min(element_bytes, 4)}")
    box, steps = array.array("I", (cols, rows, 1, 1, 1)), array.array("I", (1,) * 5)
    return int(kind), (box.tobytes(), steps.tobytes(), *map(int, modes))


def _launch_config(geometry: Geometry, is_early: bool, stream: int) -> Any:
    api = _api()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.hStream = geometry.shared_bytes, stream
    if is_early:
        early = api.CUlaunchAttribute()
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


class CudaFunction(Function):
    def __init__(self, device: CudaDevice, image: bytes, name: str, starts_early: bool) -> None:
        api = _api()
        self._device, self._name = device, name
        module = _checked(f"load {name}", api.cuModuleLoadData(image))
        self._handle = _checked(f"find {name}", api.cuModuleGetFunction(module, name.encode()))
        self._counters = int(_checked(f"load {name}", api.cuModuleGetGlobal(module, b"pk_job_counters")[:2]))
        self._counter_of_stream: dict[int, int] = {}
        self._counters_given = itertools.count()
        is_new = _checked("tell its version", api.cuDriverGetVersion()) >= _EARLY_LAUNCH_DRIVER
        self._may_overlap = is_new and device.properties.major >= _EARLY_LAUNCH_MAJOR
        self._is_early = starts_early and self._may_overlap

        attribute = api.CUfunction_attribute
        static = api.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._handle)
        room = device.target.shared_limit - _checked(f"load {name}", static)
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(f"give {name} its shared memory", api.cuFuncSetAttribute(self._handle, dynamic, room))

    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        api, device = _api(), self._device
        start, handle = api.cuLaunchKernelEx, self._handle
        if geometry.leaves_room and self._may_overlap:
            percentage = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            with device.current():
                _checked(f"share out {self._name}'s memory", api.cuFuncSetAttribute(handle, percentage, 100))
        config_for = functools.lru_cache(_MOST_STREAMS)(
            lambda stream: _launch_config(geometry, self._is_early and device.is_lasting(stream), stream)
        )
        current_stream, index, doing = torch_internals.stream_getter(), device.index, f"launch {self._name}"

        def launch(parameters: int) -> None:
            config = config_for(current_stream(index))
            if start(config, handle, parameters, 0)[0]:  # this thread may have no context yet
                with device.current():
                    _checked(doing, start(config, handle, parameters, 0))

        return launch

    def idle_counter(self) -> int | None:
        stream = torch_internals.stream_getter()(self._device.index)
        if stream and _api().cuStreamIsCapturing(stream)[1]:
            return None  # a graph may be replayed on any stream
        if stream not in self._counter_of_stream:
            if not self._device.is_lasting(stream):
                return None
            self._counter_of_stream[stream] = next(self._counters_given)
        number = self._counter_of_stream[stream]
        return self._counters + 4 * number if number < _JOB_COUNTERS else None
