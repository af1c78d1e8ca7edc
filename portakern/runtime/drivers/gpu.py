"""What NVIDIA and AMD GPUs share: torch's description of them, its allocator and its streams."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from portakern.runtime import torch_internals
from portakern.runtime.drivers.base import Device
from portakern.runtime.errors import DeviceError, Error
from portakern.runtime.targets import Target

_TORCH_STREAMS = 32  # torch hands out its streams in turn, from a pool of this many


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.torch_device = torch.device("cuda", index)
        self.name = self.properties.name
        self.multiprocessors = self.properties.multi_processor_count
        self.cache_bytes = self.properties.L2_cache_size
        self.verdicts: dict[Target, Error | None] = {}  # for each lowering that was tested, why it failed

    @property
    @abstractmethod
    def driver(self) -> str:
        """The driver's name and version."""

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return torch_internals.gpu_allocator(self.torch_device, shape, dtype)

    def selected(self) -> AbstractContextManager[Any]:
        """Makes it torch's current device."""
        return torch.cuda.device(self.index)

    @abstractmethod
    def relaxed_capture(self) -> AbstractContextManager[None]:
        """Lets this thread allocate, load and wait without spoiling a graph capture that is under way."""

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """On a stream that no graph is being captured from."""
        for _ in range(_TORCH_STREAMS):
            with self.relaxed_capture(), torch.cuda.stream(torch.cuda.Stream(self.index)):
                if not torch.cuda.is_current_stream_capturing():
                    yield
                    return
        raise DeviceError("Every stream is being captured: call the op once before the capture begins.")
