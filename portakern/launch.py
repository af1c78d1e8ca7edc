"""A launch prepared for tensors of fixed shapes, so that repeating it only writes their addresses."""

from __future__ import annotations

import ctypes
import functools
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import torch

from portakern import arguments
from portakern.arguments import Packed
from portakern.drivers.base import Device, Function, Geometry, MapLayout
from portakern.manifest import Kind, Manifest

Launch = Callable[..., None]

_ALIGNMENT = 64  # a tensor map's


class _TensorMap:
    """In a frame. It is written when a launch first knows its tensor's address."""

    def __init__(self, device: Device, at: int, word: int, layout: MapLayout) -> None:
        self._device, self._at, self._layout = device, at, layout
        self._move: Callable[[int], object] | None = None
        self.word, self.data = word, -1

    def point_at(self, data: int) -> None:
        if self._move:
            self._move(data)
        else:
            self._move = self._device.tensor_map(self._at, self._layout, data)
        self.data = data


class _Frame:
    """The parameters in memory. Drivers read them with the interpreter unlocked, so a call has a frame to itself."""

    def __init__(
        self, device: Device, function: Function, manifest: Manifest, packed: Packed, geometry: Geometry,
        varying: Sequence[str],
    ) -> None:  # fmt: skip
        size = len(packed.data)
        self._memory = ctypes.create_string_buffer(size + 2 * _ALIGNMENT)
        self._address = address = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _ALIGNMENT
        self._bytes = memoryview(self._memory).cast("B")[address - ctypes.addressof(self._memory) :]
        self._bytes[:size] = packed.data
        self.words = self._bytes[: size // 8 * 8].cast("Q")
        offsets = [0] if manifest.takes_struct else [parameter.offset for parameter in manifest.parameters]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(address + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._pointers)

        self._device, self._extents = device, list(packed.extents)
        self._maps = {at: _TensorMap(device, address + at, word, layout) for at, word, layout in packed.maps}
        places = {name: n for n, name in enumerate(packed.given)}
        by_name = {parameter.name: parameter for parameter in manifest.parameters} if varying else {}
        self._varying = [(by_name[name], places.get(name)) for name in varying]
        self.varying: Any = None

        self.start = function.launcher(geometry, self._extents) if all(geometry.grid) else _do_nothing
        if (packed.jobs or 0) > geometry.grid[0]:
            self.start = _counting_jobs(self.start, self.words, packed.counter_word, function, device)
        if packed.maps:
            self.start = _moving_maps(self.start, self.words, self._maps)

    def vary(self, values: Sequence[Any]) -> None:
        for (parameter, place), value in zip(self._varying, values, strict=True):
            if parameter.kind == Kind.SCALAR:
                arguments.write_scalar(self._bytes, parameter, value)
            elif place is not None:
                itemsize = self._extents[place].element_bytes
                self._extents[place] = extent = arguments.write_layout(self._bytes, parameter, itemsize, *value)
                if parameter.kind == Kind.MAPPED_SOURCE:
                    at, layout = self._address + parameter.offset, arguments.map_layout(parameter, extent)
                    self._maps[parameter.offset] = _TensorMap(self._device, at, extent.word, layout)
        self.varying = values


def _moving_maps(start: Callable[[int], None], words: Any, maps: dict[int, _TensorMap]) -> Callable[[int], None]:
    def launch(parameters: int) -> None:
        for tensor_map in maps.values():
            if tensor_map.data != words[tensor_map.word]:
                tensor_map.point_at(words[tensor_map.word])
        start(parameters)

    return launch


def _counting_jobs(
    start: Callable[[int], None], words: Any, word: int | None, function: Function, device: Device
) -> Callable[[int], None]:
    def launch(parameters: int) -> None:
        address = function.idle_counter()
        if address is None:
            counter = torch.zeros(1, dtype=torch.int32, device=device.torch_device)
            address = counter.data_ptr()
        words[word] = address
        start(parameters)

    return launch


def prepare(
    device: Device, function: Function, manifest: Manifest, packed: Packed, geometry: Geometry,
    varying: Sequence[str] = (),
) -> Launch:  # fmt: skip
    """The launch takes the tensors alone: by name, or in order and without those that were None. It checks nothing:
    they must have the shapes, strides, dtypes, device and 16-byte alignment of the ones it was prepared with.

    The parameters named in `varying` may change. The launch then also takes `varying`, a tuple with a value for each:
    a number, or a tensor's shape and strides, which must not make it empty.
    """
    new_frame = functools.partial(_Frame, device, function, manifest, packed, geometry, varying)
    words = tuple(extent.word for extent in packed.extents)
    return _launch_maker(tuple(packed.given), words, tuple(packed.absent), bool(varying))([new_frame()], new_frame)


@functools.cache
def _launch_maker(given: tuple[str, ...], words: tuple[int, ...], absent: tuple[str, ...], varies: bool) -> Any:
    """Python itself binds names to a function's parameters faster than any loop could, so the function is written."""

    def is_usable(name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")

    names = [name if is_usable(name) else f"_{n}" for n, name in enumerate(given)]
    by_name = [f"{name}=None" for name in sorted({*absent, "varying"} - {*given}) if is_usable(name)]
    lines = [
        "def make(_idle, _new_frame):",
        f"    def launch({', '.join([*names, *(['*', *by_name] if by_name else [])])}):",
        "        try: _frame = _idle.pop()",
        "        except IndexError: _frame = _new_frame()",
        *["        if varying != _frame.varying: _frame.vary(varying)"] * varies,
        "        _words = _frame.words",
        *(f"        _words[{word}] = {name}.data_ptr()" for name, word in zip(names, words, strict=True)),
        "        _frame.start(_frame.parameters)",
        "        _idle.append(_frame)",
        "    return launch",
    ]
    namespace: dict[str, Any] = {}
    exec("\n".join(lines), namespace)
    return namespace["make"]


def _do_nothing(parameters: int) -> None:
    """An empty grid is an error to the drivers."""
