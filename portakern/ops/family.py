"""What the tools need to know of a family of ops."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from portakern.ops.plan import Plan
from portakern.runtime.dispatch import Site
from portakern.runtime.kernel import Kernel
from portakern.runtime.targets import KIB, Target

Calls = Callable[[Plan], object]  # it calls planners, on tensors from the plan's `empty`

HALVES = (torch.bfloat16, torch.float16)
LENGTHS = [2**n for n in range(13)]  # a length chooses its kernel by the range that it is in


class Example(NamedTuple):
    """One of the kernels that a call launches."""

    kernel: str
    call: Calls
    multiplies: torch.dtype | None = None  # on the matrix unit, where that takes the type
    products: Literal["best", "any"] = "best"  # teams of one wave cannot use the best instruction

    def kernel_for(self, target: Target) -> Kernel:
        """The example must be one that keeps the target's own lowering."""
        launched = kernels_of(self.call, Gpu(target))
        return next(kernel for kernel, lowering in launched if (kernel.name, lowering) == (self.kernel, target))


@dataclass(frozen=True)
class Family:
    name: str
    examples: Mapping[str, Example]  # by label, for `portakern compile`
    usual_calls: Calls  # for `portakern cache warm`
    # These two name modules, which import the ops and so are loaded later.
    suite: Sequence[str]  # each has CASES
    bench: Sequence[str]  # each has ROWS, and may have `random_row` and WORKLOADS

    def gathered(self, modules: Sequence[str], name: str) -> list[Any]:
        """What each of those modules has by that name, if it has it."""
        return [getattr(module, name) for module in map(pkgutil.resolve_name, modules) if hasattr(module, name)]


class Gpu(NamedTuple):
    """All that a planner asks of a device."""

    target: Target
    multiprocessors: int = 100
    most_threads: int = 1024
    cache_bytes: int = 32 * KIB**2  # it orders jobs, and chooses no kernel


def kernels_of(calls: Calls, gpu: Gpu) -> list[tuple[Kernel, Target]]:
    """Those that the calls would launch there, each with its lowering. Nothing is compiled."""
    calls(survey := _Survey(gpu))
    return list(survey.kernels)


class _Survey(Plan):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(Site(gpu, gpu.target, None), [])  # type: ignore[arg-type]
        self.kernels: dict[tuple[Kernel, Target], None] = {}

    def launch(self, kernel: Kernel, /, **arguments: Any) -> None:
        self.kernels[kernel, self.site.target] = None
