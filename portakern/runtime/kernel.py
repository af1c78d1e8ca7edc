"""`pk.Kernel`: source written against portakern.h, compiled for wherever its arguments are."""

from __future__ import annotations

import math
import operator
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from portakern.runtime import (
    arguments,
    arrays,
    compilers,
    dispatch,
    launch,
    locks,
    manifest,
    recording,
    settings,
    sources,
    targets,
)
from portakern.runtime.cache import Binary
from portakern.runtime.drivers.base import Function, Geometry
from portakern.runtime.errors import CompileError
from portakern.runtime.launch import Launch

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LIBRARY_INCLUDE = re.compile(r"""^[ \t]*#[ \t]*include[ \t]*[<"](lib/\w+\.h)[>"]""", re.M)
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024

C_TYPES = {
    torch.float16: "pk::half",
    torch.bfloat16: "pk::bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.int8: "pk::int8",
    torch.uint8: "pk::uint8",
    torch.int32: "pk::int32",
    torch.int64: "pk::int64",
}


class Kernel:
    """A kernel that compiles on first use, once for each target.

    Args:
        source: C++17 that includes <portakern.h>.
        name: a kernel that it defines, with PK_KERNEL or as `extern "C" __global__`.
        defines: macros for the source. Values are numbers, torch dtypes or one line of C++.
    """

    _prelude = ""  # what the header itself is to see

    def __init__(self, source: str, name: str, defines: Mapping[str, Any] | None = None) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source must be C++ in a string, got {type(source).__name__}")
        self.name = _identifier("name", name)
        self.defines = dict(defines or {})
        macros = "".join(f"#define {_identifier('a define', k)} {_macro_text(k, v)}\n" for k, v in self.defines.items())
        undo = "".join(f"#undef {macro}\n" for macro in self.defines)
        body = source.removeprefix("\ufeff")
        # Our headers come first, so that a define called T or N cannot reach into their templates.
        library = [name for name in _LIBRARY_INCLUDE.findall(body) if (sources.KERNELS / name).is_file()]
        headers = "".join(f"#include <{name}>\n" for name in ("portakern.h", *library))
        self._text = f'{self._prelude}{headers}{macros}#line 1 "{name}.cpp"\n{body}\n\n{undo}PK_MANIFEST({name})\n'
        self.source = body
        self._loaded: dict[tuple[object, targets.Target], tuple[Function, manifest.Manifest]] = {}
        self._built_ahead: dict[tuple[object, targets.Target], Binary] = {}
        self._lock = locks.Lock()

    @recording.of_kernel(when_only_described=None)
    def __call__(
        self,
        /,
        *args: Any,
        grid: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        **named: Any,
    ) -> None:
        """Queues the kernel on the current stream of its tensors' device. What PK_FIELDS declares may go by name.

        `block` defaults to PK_KERNEL's thread count, and `grid` to what a pk::Jobs argument needs.
        `shared_bytes` is dynamic shared memory beyond what PK_KERNEL declares.
        """
        given: dict[Any, Any] = dict(enumerate(args)) | named
        with arrays.stream_of(next(filter(arrays.is_array, given.values()), None)):
            values = {n: arrays.to_tensor(f"argument {n}", a) if arrays.is_array(a) else a for n, a in given.items()}
            described = self._load(self._site(values.values()))[1]
            keys = arguments.in_order(self.name, described, range(len(args)), {name: name for name in named})
            ordered = [values[key] for key in keys]
            start = self.prepare(*ordered, grid=grid, block=block, shared_bytes=shared_bytes)
            for key, parameter in zip(keys, described.parameters, strict=True):
                if parameter.writable and arrays.is_array(given[key]):
                    arrays.to_tensor(f"argument {key}", given[key], written=True)
            start(*(value for value in ordered if isinstance(value, torch.Tensor)))

    @recording.of_kernel(when_only_described=lambda *tensors, **named: None)
    def prepare(
        self,
        /,
        *args: Any,
        grid: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        leaves_room: bool = False,
        **named: Any,
    ) -> Launch:
        """Does all of a call but the launch, which can then be repeated cheaply on other tensors of these shapes.

        With `leaves_room`, this kernel gives up its first-level cache from now on, so that a kernel that needs
        that memory as shared memory can start beside it.
        """
        site = self._site([*args, *named.values()])
        geometry: dict[str, Any] = {"grid": grid, "block": block, "shared_bytes": shared_bytes}
        return launch.repeatable(self.prepared(site, args, **geometry, leaves_room=leaves_room, **named))

    def prepared(
        self, site: dispatch.Site, args: Sequence[Any], /, *, grid: Any = None, block: Any = None,
        shared_bytes: int = 0, leaves_room: bool = False, **named: Any,
    ) -> launch.Prepared:  # fmt: skip
        """The same for a site. Only the tensors' layouts matter."""
        function, described = self._load(site)
        if log := settings.current().settings.log:
            log.kernels[self, site] = None
        packed = arguments.pack(self.name, described, arguments.in_order(self.name, described, args, named))
        if grid is None and packed.jobs is not None:
            at_once = site.device.multiprocessors * max(described.resident_blocks, 1)
            grid = min(packed.jobs, at_once) if site.target.persistent_blocks else packed.jobs
        geometry = Geometry(
            _dimensions("grid", grid, 0),
            _dimensions("block", (described.threads or None) if block is None else block, 1),
            described.shared_bytes + operator.index(shared_bytes),
            leaves_room,
        )
        _check_limits(geometry, described, site.target)
        return launch.Prepared(site.device, function, described, packed, geometry)

    def build(self, target: targets.Target | str, compiler: compilers.Compiler | None = None) -> Binary:
        """Compiles for a target that need not be present, by default with its vendor's compiler."""
        chosen = target if isinstance(target, targets.Target) else targets.find(target)
        try:
            return (compiler or compilers.offline(chosen)).build(self._text, chosen)
        except CompileError as error:
            raise CompileError(self._culprit(str(error)) + str(error)) from None

    def _culprit(self, log: str) -> str:
        """The line of the source that a log blames, which a template's backtrace would otherwise bury."""
        place = re.compile(rf"\b{self.name}\.cpp[:(](\d+)|line (\d+) of {self.name}\.cpp")
        mentions = [text for text in log.splitlines() if place.search(text) and "warning" not in text]
        found = place.search(
            next((text for text in mentions if re.search("error|from here", text)), "\n".join(mentions))
        )
        if not found:
            return ""
        number, lines = int(found[1] or found[2]), re.split(r"\r\n?|\n", self.source)
        if number > len(lines):  # in the manifest, which comes after the source
            return f"the source must define a kernel called {self.name}, whose parameters Python can pass\n"
        return f"{self.name}.cpp:{number}: {lines[number - 1].strip()}\n"

    def _site(self, args: Iterable[Any]) -> dispatch.Site:
        devices = {value.device for value in args if isinstance(value, torch.Tensor)}
        if len(devices) != 1:
            found = ", ".join(sorted(map(str, devices))) or "no tensor"
            raise ValueError(f"{self.name} runs where its tensors are, which must be one device; got {found}")
        return dispatch.site_of(devices.pop())

    def _load(self, site: dispatch.Site) -> tuple[Function, manifest.Manifest]:
        key = (site.device, site.target)
        with self._lock:
            if key not in self._loaded:
                image = (self._built_ahead.pop(key, None) or self.build(site.target, site.device.compiler())).image
                described = manifest.read(image)
                self._loaded[key] = site.device.load(image, self.name, described), described
            return self._loaded[key]

    def _build_ahead(self, site: dispatch.Site, compiler: compilers.Compiler) -> None:
        key = (site.device, site.target)
        with self._lock, suppress(Exception):  # `_load` meets the error again, in the caller's thread
            if key not in self._loaded and key not in self._built_ahead:
                self._built_ahead[key] = self.build(site.target, compiler)


def build_together(kernels: Iterable[tuple[Kernel, dispatch.Site]]) -> None:
    """Compiles side by side those that are not loaded yet, so that a first call waits only for the slowest."""
    new = [(kernel, at) for kernel, at in dict.fromkeys(kernels) if (at.device, at.target) not in kernel._loaded]
    for kernel, site in new[1:]:  # the caller's thread builds the first, and then waits at each one's lock
        thread = threading.Thread(target=kernel._build_ahead, args=(site, site.device.compiler()))
        with suppress(RuntimeError):  # Python may refuse one, as after the main thread has ended
            thread.start()


def _identifier(what: str, text: object) -> str:
    if not isinstance(text, str) or not _IDENTIFIER.fullmatch(text):
        raise ValueError(f"{what} must be a C++ identifier, got {text!r}")
    return text


def _macro_text(name: str, value: Any) -> str:
    if isinstance(value, torch.dtype) and value in C_TYPES:
        return C_TYPES[value]
    if hasattr(value, "__index__"):
        return str(int(value)) if value >= 0 else f"({int(value)})"
    if isinstance(value, float):
        if math.isnan(value):
            raise ValueError(f"define {name} must not be NaN")
        return f"({float(value)!r})".replace("inf", "pk::infinity()")
    if not isinstance(value, str):
        raise TypeError(f"define {name} must be a number, a torch dtype or a string, got {value!r}")
    if re.search(r"[\n\r\0]|/\*|\\\s*$", value):
        raise ValueError(f"define {name} must be one line, with no block comment or final backslash, got {value!r}")
    return value


def _dimensions(name: str, given: Any, least: int) -> tuple[int, int, int]:
    try:
        sizes = [operator.index(size) for size in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise TypeError(f"{name} must be one to three integers, got {given!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{name} must be one to three integers, each at least {least}, got {given!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _check_limits(geometry: Geometry, described: manifest.Manifest, target: targets.Target) -> None:
    if any(size > most for size, most in zip(geometry.grid, _MOST_BLOCKS, strict=True)):
        raise ValueError(f"grid must be at most {_MOST_BLOCKS}, got {geometry.grid}")
    if math.prod(geometry.block) > (described.threads or _MOST_THREADS):
        raise ValueError(f"block must have at most {described.threads or _MOST_THREADS} threads, got {geometry.block}")
    if not described.shared_bytes <= geometry.shared_bytes <= target.shared_limit:
        room, asked = target.shared_limit - described.shared_bytes, geometry.shared_bytes - described.shared_bytes
        raise ValueError(f"shared_bytes must be from 0 to {room} on {target.name}, got {asked}")
