"""A launch prepared for tensors of fixed shapes, so that repeating it only writes their addresses.

Loops and keywords would take as long as the driver does, so what repeats a launch is written out as Python source.
"""

from __future__ import annotations

import ctypes
import functools
import keyword
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from portakern.runtime import arguments, torch_internals
from portakern.runtime.arguments import Packed
from portakern.runtime.drivers.base import Device, Extent, Function, Geometry
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.manifest import Kind, Manifest, Parameter

Launch = Callable[..., Any]

_ALIGNMENT = 64  # a tensor map's


class Prepared(NamedTuple):
    device: Device
    function: Function
    manifest: Manifest
    packed: Packed
    geometry: Geometry

    def statements(self, frame: str, addresses: Sequence[str]) -> Iterator[str]:
        """What launches from that Frame, given an expression for each tensor's address."""
        yield f"_words = {frame}.words"
        for place, (extent, address) in enumerate(zip(self.packed.extents, addresses, strict=True)):
            word = f"_words[{extent.word}]"
            if place in self.packed.mapped:
                yield f"if {word} != {address}: {word} = {address}; {frame}.maps[{place}].point_at({word})"
            else:
                yield f"{word} = {address}"
        yield f"{frame}.start({frame}.parameters)"


class _TensorMap:
    """In a frame. It is written when a launch first knows its tensor's address."""

    def __init__(self, device: Device, at: int, parameter: Parameter, extent: Extent) -> None:
        self._write = functools.partial(device.tensor_map, at, parameter.box)
        self.extent = extent
        self.move: Callable[[int], object] | None = None

    def point_at(self, data: int) -> None:
        if self.move is None or self.move(data):
            self.move = self._write(self.extent, data)


class Frame:
    """The parameters in memory. Drivers read them with the interpreter unlocked, so a call has a frame to itself."""

    def __init__(self, prepared: Prepared, varying: Sequence[str] = ()) -> None:
        device, function, manifest, packed, geometry = prepared
        size = len(packed.data)
        self._memory = ctypes.create_string_buffer(size + 2 * _ALIGNMENT)
        address = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _ALIGNMENT
        self._bytes = memoryview(self._memory).cast("B")[address - ctypes.addressof(self._memory) :]
        self._bytes[:size] = packed.data
        self.words = self._bytes[: size // 8 * 8].cast("Q")
        offsets = [0] if manifest.takes_struct else [parameter.offset for parameter in manifest.parameters]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(address + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._pointers)

        self._extents = list(packed.extents)
        self.maps = {
            place: _TensorMap(device, address + parameter.offset, parameter, packed.extents[place])
            for place, parameter in packed.mapped.items()
        }
        by_name = {parameter.name: parameter for parameter in manifest.parameters} if varying else {}
        places = {name: place for place, name in enumerate(packed.given)}
        # Only the emulators and tensor maps read extents.
        described = self.maps if isinstance(device, Gpu) else places.values()
        self._described = [(n, places[name]) for n, name in enumerate(varying) if places.get(name) in described]
        self._writers = [
            (n, arguments.writer(self._bytes, by_name[name]))
            for n, name in enumerate(varying)
            if name in places or by_name[name].kind is Kind.SCALAR
        ]
        self.varying: Any = None

        self.start = function.launcher(geometry, self._extents) if all(geometry.grid) else _do_nothing
        if (packed.jobs or 0) > geometry.grid[0]:
            self.start = _counting_jobs(self.start, self.words, packed.counter_word, function, device)

    def vary(self, values: Sequence[Any]) -> None:
        """Takes a tuple for each parameter that varies: an int alone, or a tensor's sizes, none 0, and then strides."""
        for n, write in self._writers:
            write(*values[n])
        for n, place in self._described:
            self._extents[place] = extent = arguments.laid_out(self._extents[place], values[n])
            if tensor_map := self.maps.get(place):
                tensor_map.extent, tensor_map.move, self.words[extent.word] = extent, None, 0
        self.varying = values


def repeatable(prepared: Prepared) -> Launch:
    """The launch takes the tensors alone: by name, or in order and without those that were None. It checks nothing:
    they must have the shapes, strides, dtypes, device and 16-byte alignment of the ones it was prepared with."""

    def is_usable(name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")

    names = [name if is_usable(name) else f"_{n}" for n, name in enumerate(prepared.packed.given)]
    ignored = [f"{name}=None" for name in prepared.packed.absent if is_usable(name)]
    body = [
        "try: _frame = _idle.pop()",
        "except IndexError: _frame = _new_frame()",
        *prepared.statements("_frame", [f"{name}.data_ptr()" for name in names]),
        "_idle.append(_frame)",
    ]
    new_frame = functools.partial(Frame, prepared)
    parameters = [*names, *(["*", *ignored] if ignored else [])]
    return written(prepared.device, parameters, body, {"_idle": [new_frame()], "_new_frame": new_frame})


def written(device: Device, parameters: Sequence[str], body: Sequence[str], values: dict[str, Any]) -> Launch:
    """The function with those parameters and statements, which see the values by their names.

    They run with that device as the current one, which its allocators and launchers take for granted.
    """
    if isinstance(device, Gpu) and torch.cuda.device_count() > 1:
        values = {**values, "_current_device": torch_internals.device_getter(), "_selected": device.selected}
        inner = [f"  {statement}" for statement in body]
        body = [f"if _current_device() == {device.index}:", *inner, "else:", "  with _selected():"]
        body += [f"  {statement}" for statement in inner]
    lines = [f"def make({', '.join(values)}):", f"  def launch({', '.join(parameters)}):"]
    return _maker("\n".join([*lines, *(f"    {statement}" for statement in body), "  return launch"]))(*values.values())


@functools.lru_cache(1024)
def _maker(source: str) -> Any:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<portakern launch>", "exec"), namespace)
    return namespace["make"]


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


def _do_nothing(parameters: int) -> None:
    """An empty grid is an error to the drivers."""
