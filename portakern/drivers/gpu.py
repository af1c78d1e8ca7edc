"""What NVIDIA and AMD GPUs share: torch's description of them, and the self-test of a lowering."""

from __future__ import annotations

import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from portakern import compilers, self_test, targets, torch_internals
from portakern.drivers.base import Device
from portakern.errors import DeviceError, Error
from portakern.targets import Target

_TORCH_STREAMS = 32  # torch hands out its streams in turn, from a pool of this many


class Gpu(Device):
    architecture: Target  # what its name promises, before any self-test

    def __init__(self, index: int) -> None:
        self.properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.torch_device = torch.device("cuda", index)
        self.name = self.properties.name
        self.multiprocessors = self.properties.multi_processor_count
        self.cache_bytes = self.properties.L2_cache_size
        self._working: set[str] = set()

    @functools.cached_property
    def target(self) -> Target:  # type: ignore[override]
        """An architecture outside the table keeps the alias lowering if that works, and else gets plain arithmetic."""
        if self.architecture.name in targets.TARGETS:
            return self.architecture
        try:
            self._self_test(self.architecture)
            return self.architecture
        except Error as error:
            reason = str(error).splitlines()[0]
        plain = replace(self.architecture, matrix="plain")
        self._self_test(plain)
        warnings.warn(
            f"portakern multiplies in plain arithmetic on {plain.name}, which is slow. {reason}", stacklevel=2
        )
        return plain

    def compiler(self) -> compilers.Compiler:
        return compilers.native(self.architecture)

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return torch_internals.gpu_allocator(self.torch_device, shape, dtype)

    def require_working(self, target: Target) -> None:
        """Raises DeviceError if this is an alias lowering that multiplies wrongly here."""
        if target.matrix == "alias":
            self._self_test(target)

    @abstractmethod
    def relaxed_capture(self) -> AbstractContextManager[None]:
        """Lets this thread allocate, load and wait without spoiling a graph capture that is under way."""

    def _self_test(self, target: Target) -> None:
        if target.matrix not in self._working:
            with self.relaxed_capture(), self._stream_outside_capture():
                self_test.run(self, target)
            self._working.add(target.matrix)

    @contextmanager
    def _stream_outside_capture(self) -> Iterator[None]:
        for _ in range(_TORCH_STREAMS):
            with torch.cuda.stream(torch.cuda.Stream(self.index)):
                if not torch.cuda.is_current_stream_capturing():
                    yield
                    return
        raise DeviceError("Every stream is being captured: call the op once before the capture begins.")
