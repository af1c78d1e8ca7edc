"""Runs an op on DTensors, given a rule that names each tensor's dimensions.

A name is a letter, or "." for a dimension that the op needs whole. Each mesh dimension splits one letter: that of
the rule's first argument that is already split by a letter there. An argument without the letter is replicated, and
a result without it is a partial sum.

torch's own `register_sharding` cannot say that groups of heads must stay together over several mesh dimensions, and
refuses the plain tensors that go with DTensors here, such as offsets and dropout's seed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from portakern.runtime import recording, torch_internals

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """Names align with a tensor's last dimensions, as in broadcasting. An argument that is left out is needed whole."""

    arguments: dict[str, str]
    results: Sequence[str | None]  # None for one that is the same on every device
    run: Callable[[Any, Arguments, Split], Any] | None = None  # in place of the plain call on each device's part


def rule(*names: str) -> Callable[[Callable[[Arguments], Layout]], Callable[[Arguments], Layout]]:
    """Registers a function from an op's arguments, by their names in its schema, to their layout."""

    def register(describe: Callable[[Arguments], Layout]) -> Callable[[Arguments], Layout]:
        def dispatch(_: type, op: Any, types: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
            arguments = dict(itertools.zip_longest(torch_internals.argument_types(op), args))  # last Nones are left out
            return _call(op, arguments, describe(arguments))

        for name in names:
            torch.library.register_torch_dispatch(f"portakern::{name}", DTensor, dispatch)
        return describe

    return register


class Split:
    """The letter that each mesh dimension splits, or None."""

    def __init__(self, arguments: Arguments, layout: Layout) -> None:
        distributed: Arguments = {name: x for name, x in arguments.items() if isinstance(x, DTensor)}
        first, self.mesh = next((name, x.device_mesh) for name, x in distributed.items())
        for name, x in distributed.items():
            if x.device_mesh != self.mesh:
                raise ValueError(f"{name} must be on {first}'s mesh {self.mesh}, got {x.device_mesh}")

        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self._names = {name: _aligned(layout.arguments.get(name, ""), x) for name, x in tensors.items()}
        self._sizes: dict[str, list[int]] = {}
        for name, x in tensors.items():
            for letter, size in zip(self._names[name], x.shape, strict=True):
                self._sizes.setdefault(letter, []).append(size)

        self.letters: list[str | None] = []
        for dim in range(self.mesh.ndim):
            # A subclass of Shard, as FSDP's, orders the parts differently.
            placed = ((name, distributed[name].placements[dim]) for name in layout.arguments if name in distributed)
            wanted = [self._names[name][place.dim] for name, place in placed if type(place) is Shard]
            self.letters.append(next((x for x in wanted if x != "." and self._can_split(x, dim)), None))

    def _can_split(self, letter: str, dim: int) -> bool:
        """Sizes that differ, as those of query and key heads, must be cut at matching places."""
        parts = self.mesh.size(dim) * math.prod(self.mesh.size(d) for d, x in enumerate(self.letters) if x == letter)
        sizes = self._sizes[letter]
        return all(size == sizes[0] for size in sizes) or all(size % parts == 0 for size in sizes)

    def part_number(self, letter: str) -> int:
        number = 0
        for dim, (own, place) in enumerate(zip(self.letters, self.mesh.get_coordinate() or (), strict=True)):
            number = number * self.mesh.size(dim) + place if own == letter else number
        return number

    def local(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """A plain tensor is taken to be the same on every device."""
        x = x.detach()  # this runs below autograd
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        return torch_internals.waited_for(
            x.redistribute(self.mesh, self._placements(self._names[name], Replicate())).to_local()
        )

    def summed(self, x: torch.Tensor) -> torch.Tensor:
        """Over the devices that hold different parts."""
        return torch_internals.waited_for(
            DTensor.from_local(x, self.mesh, self._placements("", Partial()), run_check=False).full_tensor()
        )

    def of_first_device(self, x: torch.Tensor) -> torch.Tensor:
        return torch_internals.waited_for(
            DTensor.from_local(x[None], self.mesh, [Shard(0)] * self.mesh.ndim).full_tensor()
        )[0]

    def result(self, x: torch.Tensor, names: str | None, whole: torch.Tensor) -> DTensor:
        placements = self._placements(_aligned(names or "", whole), Replicate() if names is None else Partial())
        return DTensor.from_local(x, self.mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride())

    def _placements(self, names: str, otherwise: Placement) -> list[Placement]:
        return [Replicate() if x is None else Shard(names.index(x)) if x in names else otherwise for x in self.letters]


def _call(op: Any, arguments: Arguments, layout: Layout) -> Any:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    for name, x in tensors.items():
        if x.requires_grad and not isinstance(x, DTensor):
            raise TypeError(
                f"{name} is a plain tensor among DTensors, and requires a gradient: distribute or detach it"
            )
    split = Split(arguments, layout)
    parts = arguments | {name: split.local(name, x) for name, x in tensors.items()}
    results = layout.run(op, parts, split) if layout.run else op(*parts.values())

    shapes = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    with recording.paused():  # no device makes this call
        wholes = op(*(arguments | shapes).values())
    if isinstance(results, torch.Tensor):
        return split.result(results, layout.results[0], wholes)
    return tuple(split.result(*each) for each in zip(results, layout.results, wholes, strict=True))


def _aligned(names: str, x: torch.Tensor) -> str:
    """A name for each dimension. One of size 1 is broadcast, so it is never split."""
    padded = names.rjust(x.dim(), ".")[max(len(names) - x.dim(), 0) :]
    return "".join("." if size == 1 else letter for letter, size in zip(padded, x.shape, strict=True))
