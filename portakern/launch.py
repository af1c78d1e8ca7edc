"""A launch prepared for tensors of fixed shapes, so that repeating it only writes their addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch

from portakern.arguments import Packed
from portakern.drivers.base import Device, Function, Geometry
from portakern.manifest import Manifest

_ALIGNMENT = 64  # a tensor map's


class _Frame:
    """The parameters in memory. Drivers read them with the interpreter unlocked, so a call has a frame to itself."""

    def __init__(self, manifest: Manifest, data: bytearray) -> None:
        self._memory = ctypes.create_string_buffer(len(data) + 2 * _ALIGNMENT)
        self.address = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _ALIGNMENT
        ctypes.memmove(self.address, bytes(data), len(data))
        self.words = (ctypes.c_uint64 * (len(data) // 8)).from_address(self.address)
        offsets = [0] if manifest.takes_struct else [parameter.offset for parameter in manifest.parameters]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(self.address + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._pointers)
        self.map_movers: list[tuple[int, Callable[[int], object]]] = []


class Launch:
    """Call it with the tensors alone, in order, leaving out those that were None. It checks nothing:
    they must have the shapes, strides, dtypes, device and 16-byte alignment of the ones it was prepared with."""

    def __init__(
        self, device: Device, function: Function, manifest: Manifest, packed: Packed, geometry: Geometry
    ) -> None:
        self._device, self._function, self._manifest, self._packed = device, function, manifest, packed
        self._address_words = list(enumerate(extent.word for extent in packed.extents))
        self._draws_jobs = packed.jobs is not None and packed.jobs > geometry.grid[0]
        self._is_simple = not (packed.maps or self._draws_jobs)
        self._start = function.launcher(geometry, packed.extents) if all(geometry.grid) else _do_nothing
        self._idle_frames: list[_Frame] = []

    def __call__(self, *tensors: torch.Tensor) -> None:
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = _Frame(self._manifest, self._packed.data)
        words = frame.words
        for n, word in self._address_words:  # making a zip would take longer than this loop
            words[word] = tensors[n].data_ptr()
        if self._is_simple:
            self._start(frame.parameters)
        else:
            self._start_pipeline(frame)
        self._idle_frames.append(frame)

    def _start_pipeline(self, frame: _Frame) -> None:
        words = frame.words
        for word, move in frame.map_movers:
            move(words[word])
        if not frame.map_movers:
            frame.map_movers = [
                (word, self._device.tensor_map(frame.address + offset, layout, words[word]))
                for offset, word, layout in self._packed.maps
            ]
        if self._draws_jobs and self._packed.counter_word is not None:
            address = self._function.idle_counter()
            if address is None:
                counter = torch.zeros(1, dtype=torch.int32, device=self._device.torch_device)
                address = counter.data_ptr()
            words[self._packed.counter_word] = address
        self._start(frame.parameters)


def _do_nothing(parameters: int) -> None:
    """An empty grid is an error to the drivers."""
