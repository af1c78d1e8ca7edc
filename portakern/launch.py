"""A launch prepared for tensors of fixed shapes, so that repeating it only writes their addresses."""

from __future__ import annotations

import ctypes
import functools
import keyword
from collections.abc import Callable
from typing import Any

import torch

from portakern.arguments import Packed
from portakern.drivers.base import Device, Function, Geometry
from portakern.manifest import Manifest

Launch = Callable[..., None]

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


def prepare(device: Device, function: Function, manifest: Manifest, packed: Packed, geometry: Geometry) -> Launch:
    """The launch takes the tensors alone: by name, or in order and without those that were None. It checks nothing:
    they must have the shapes, strides, dtypes, device and 16-byte alignment of the ones it was prepared with."""
    start = function.launcher(geometry, packed.extents) if all(geometry.grid) else _do_nothing
    counter_word = packed.counter_word if (packed.jobs or 0) > geometry.grid[0] else None

    def start_pipeline(frame: _Frame) -> None:
        words = frame.words
        for word, move in frame.map_movers:
            move(words[word])
        if not frame.map_movers:
            frame.map_movers = [
                (word, device.tensor_map(frame.address + offset, layout, words[word]))
                for offset, word, layout in packed.maps
            ]
        if counter_word is not None:
            address = function.idle_counter()
            if address is None:
                counter = torch.zeros(1, dtype=torch.int32, device=device.torch_device)
                address = counter.data_ptr()
            words[counter_word] = address
        start(frame.parameters)

    is_simple = not packed.maps and counter_word is None
    words = tuple(extent.word for extent in packed.extents)
    make = _launch_maker(tuple(packed.given), words, tuple(packed.absent), is_simple)
    return make([], lambda: _Frame(manifest, packed.data), start if is_simple else start_pipeline)


@functools.cache
def _launch_maker(given: tuple[str, ...], words: tuple[int, ...], absent: tuple[str, ...], is_simple: bool) -> Any:
    """Python itself binds names to a function's parameters faster than any loop could, so the function is written."""

    def is_usable(name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")

    names = [name if is_usable(name) else f"_{n}" for n, name in enumerate(given)]
    ignored = [f"{name}=None" for name in absent if is_usable(name)]
    lines = [
        "def make(_idle, _new_frame, _start):",
        f"    def launch({', '.join([*names, *(['*', *ignored] if ignored else [])])}):",
        "        try: _frame = _idle.pop()",
        "        except IndexError: _frame = _new_frame()",
        "        _words = _frame.words",
        *(f"        _words[{word}] = {name}.data_ptr()" for name, word in zip(names, words, strict=True)),
        f"        _start(_frame{'.parameters' if is_simple else ''})",
        "        _idle.append(_frame)",
        "    return launch",
    ]
    namespace: dict[str, Any] = {}
    exec("\n".join(lines), namespace)
    return namespace["make"]


def _do_nothing(parameters: int) -> None:
    """An empty grid is an error to the drivers."""
