"""A plan: the allocations and launches of one call, noted once and then repeated for every call like it.

A planner is ordinary code on tensors that have layouts but no memory. It may take any views of them.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from portakern.ops.sizes import round_up
from portakern.runtime import launch
from portakern.runtime.arguments import VECTOR_BYTES
from portakern.runtime.dispatch import Site
from portakern.runtime.kernel import Kernel, build_together
from portakern.runtime.targets import Target

_SMALL_BYTES = 2**20  # scratch tensors up to this size share one allocation, since each takes about a microsecond
_SCRATCH_ALIGNMENT = 256
_META = torch.device("meta")

Varying = tuple[Sequence[str], Callable[..., Any]]


@dataclass(eq=False)
class _Memory:
    """An argument, or what `empty` gave."""

    name: str
    tensor: torch.Tensor
    is_new: bool
    is_seen: bool = False  # by torch, as a result or in a `call`
    first_step: int | None = None
    last_step: int = -1


@dataclass(frozen=True)
class Result:
    """Of a `call`. It can only be returned."""

    name: str


class Plan:
    def __init__(self, site: Site, tensors: Sequence[torch.Tensor | None]) -> None:
        self.site = site
        self._memories: dict[object, _Memory] = {}
        self._values: dict[str, Any] = {}
        self._kernels: list[tuple[Kernel, Site]] = []
        self._writers: list[Callable[[], list[str]]] = []  # of the steps, which must wait for their kernels
        self._steps: list[list[str]] = [[]]
        self._new_frames: list[Callable[[], launch.Frame]] = []
        self._addressed: set[_Memory] = set()
        self.tensors = [None if x is None else self._noted(f"t{n}", _stand_in(x)) for n, x in enumerate(tensors)]
        self._starts = {id(mine): x.data_ptr() for mine, x in zip(self.tensors, tensors, strict=True) if x is not None}

    def lowered_to(self, target: Target) -> Plan:
        """The same plan, for launches that are better off with another lowering."""
        view = copy.copy(self)
        view.site = replace(self.site, target=target)
        return view

    def is_front_of(self, part: torch.Tensor, whole: torch.Tensor) -> bool:
        """Whether one argument is the view `whole[..., :n]` of another. The op must name the two in `aliases`."""
        start_together = self._starts.get(id(part), -1) == self._starts.get(id(whole))
        return start_together and part.stride() == whole.stride() and all(map(operator.le, part.shape, whole.shape))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._noted(f"new{len(self._memories)}", torch.empty(shape, dtype=dtype, device=_META), is_new=True)

    def launch(self, kernel: Kernel, /, *, varying: Varying | None = None, **arguments: Any) -> None:
        """Takes what `Kernel.prepare` does, by name.

        `varying` names parameters whose values, or shapes and strides, differ from call to call. Its function gives
        them as `Frame.vary` takes them, from the plan's tensors.
        """
        self._kernels.append((kernel, self.site))
        self._writers.append(functools.partial(self._launch_statements, kernel, varying, arguments))

    def call(self, function: Callable[..., Any], *tensors: torch.Tensor | None) -> Any:
        """For torch's own work between launches, such as a copy."""
        result = Result(f"result{len(self._writers)}")
        start = f"{result.name} = {self._named(function)}"
        self._writers.append(lambda: [f"{start}({', '.join(map(self._expression, tensors))})"])
        return result

    def fill(self, to: torch.Tensor, source: torch.Tensor | None = None) -> torch.Tensor:
        """With a copy of `source`, or with zeros."""
        self.call(*((torch.Tensor.zero_, to) if source is None else (torch.Tensor.copy_, to, source)))
        return to

    def finished(self, results: Any) -> Callable[..., Any]:
        """What carries the plan out, given tensors like its own. `results` is one of them, or a sequence."""
        build_together(self._kernels)
        for write in self._writers:
            self._end_step(write())
        self._writers.clear()
        is_one = not isinstance(results, (tuple, list))
        returned = self._expression(results) if is_one else f"({', '.join(map(self._expression, results))},)"
        new_frames, frames = self._new_frames, "".join(f"frame{n}, " for n in range(len(self._new_frames)))
        self._values["new_frames"] = lambda: [new() for new in new_frames]
        self._values["idle"] = [self._values["new_frames"]()]
        body = ["try: frames = idle.pop()", "except IndexError: frames = new_frames()", f"[{frames}] = frames"]
        body += [*self._statements(), "idle.append(frames)", f"return {returned}"]
        return launch.written(self.site.device, self._parameters(), body, self._values)

    def _launch_statements(self, kernel: Kernel, varying: Varying | None, arguments: dict[str, Any]) -> list[str]:
        prepared, frame = kernel.prepared(self.site, (), **arguments), f"frame{len(self._new_frames)}"
        self._new_frames.append(functools.partial(launch.Frame, prepared, varying[0] if varying else ()))
        statements = list(prepared.statements(frame, [self._address(arguments[x]) for x in prepared.packed.given]))
        if varying:
            values = f"values = {self._named(varying[1])}({', '.join(self._parameters())})"
            statements[:0] = values, f"if values != {frame}.varying: {frame}.vary(values)"
        return statements

    def _statements(self) -> Iterator[str]:
        """Large tensors are allocated when they are first needed, and let go after their last use."""
        used = [memory for memory in self._memories.values() if memory.first_step is not None]
        small = [memory for memory in used if self._may_share(memory)]
        if len(small) > 1:
            yield from self._shared_allocation(small)
            used = [memory for memory in used if memory not in small]
        for number, step in enumerate(self._steps):
            for memory in used:
                if memory.first_step == number and memory.is_new:
                    yield f"{memory.name} = {self._allocation(memory.tensor.shape, memory.tensor.dtype)}"
                if memory.first_step == number and memory in self._addressed:
                    yield f"{memory.name}_at = {memory.name}.data_ptr()"
            yield from step
            if number < len(self._steps) - 2:
                yield from (f"del {memory.name}" for memory in used if memory.is_new and memory.last_step == number)

    def _may_share(self, memory: _Memory) -> bool:
        is_scratch = memory.is_new and not memory.is_seen
        return is_scratch and self.site.shares_scratch and 0 < memory.tensor.nbytes <= _SMALL_BYTES

    def _shared_allocation(self, memories: Sequence[_Memory]) -> Iterator[str]:
        sizes = [round_up(memory.tensor.nbytes, _SCRATCH_ALIGNMENT) for memory in memories]
        yield f"scratch = {self._allocation((sum(sizes),), torch.uint8)}"
        address = "scratch.data_ptr()"
        for memory, size in zip(memories, sizes, strict=True):
            yield f"{memory.name}_at = {address}"
            address = f"{memory.name}_at + {self._named(size)}"

    def _allocation(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        return f"{self._named(self.site.allocator(tuple(shape), dtype))}()"

    def _parameters(self) -> list[str]:
        return [f"t{n}" for n in range(len(self.tensors))]

    def _noted(self, name: str, tensor: torch.Tensor, is_new: bool = False) -> torch.Tensor:
        self._memories[tensor.untyped_storage()] = _Memory(name, tensor, is_new)
        return tensor

    def _named(self, value: Any) -> str:
        """Sizes stay out of the source, so that plans that differ only in those share it."""
        self._values[name := f"value{len(self._values)}"] = value
        return name

    def _end_step(self, statements: list[str]) -> None:
        self._steps[-1:] = statements, []

    def _used(self, view: torch.Tensor) -> tuple[_Memory, int]:
        """Its memory, and how many elements into that it starts."""
        memory = self._memories[view.untyped_storage()]  # a copy that the planner made is unknown here
        memory.last_step = len(self._steps) - 1
        if memory.first_step is None:
            memory.first_step = memory.last_step
        return memory, int(view.storage_offset() - memory.tensor.storage_offset()) if view.numel() else 0

    def _address(self, view: torch.Tensor) -> str:
        memory, offset = self._used(view)
        self._addressed.add(memory)
        return f"{memory.name}_at" + (f" + {self._named(offset * view.itemsize)}" if offset else "")

    def _expression(self, view: torch.Tensor | Result | None) -> str:
        if not isinstance(view, torch.Tensor):
            return view.name if view else "None"
        memory, offset = self._used(view)
        memory.is_seen = True
        if view is memory.tensor:
            return memory.name
        start = f"{memory.name}.storage_offset() + {self._named(offset)}"
        return f"{memory.name}.as_strided({self._named(view.shape)}, {self._named(view.stride())}, {start})"


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """With its layout and its place among 16 bytes. Arguments that share memory get stand-ins that do not."""
    offset = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
    return torch.empty(2**56, dtype=tensor.dtype, device=_META).as_strided(tensor.shape, tensor.stride(), offset)
