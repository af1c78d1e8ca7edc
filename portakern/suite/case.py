"""A case, the trial in which it runs, and its outcome."""

from __future__ import annotations

import enum
import functools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from portakern import reference
from portakern.runtime import errors, settings, torch_internals
from portakern.suite import accuracy
from portakern.suite.accuracy import Mismatch

_GUARD_BYTES = 256
_MOST_IDLE_BYTES = 2**30
_POISON = 0xFF  # NaN in every float format


class Scale(enum.IntEnum):
    QUICK = 0  # shapes just over one tile, with options covered pairwise
    FULL = 1  # the other combinations
    GPU = 2  # too large to emulate


class Trial:
    """Makes a case's inputs, and keeps its worst error. Inputs and results all lie between guards of NaN."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.worst = 0.0  # as a share of the allowed error
        self.largest_error = 0.0
        self._generator = torch.Generator().manual_seed(seed)  # on the CPU, so that all targets get the same inputs
        self._guarded: list[torch.Tensor] = []

    def empty(self, shape: tuple[int, ...], *, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize + 2 * _GUARD_BYTES
        self._guarded.append(torch.full((size,), _POISON, dtype=torch.uint8, device=device or self.device))
        return self._guarded[-1][_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(shape)

    def tensor(self, values: Any, dtype: torch.dtype) -> torch.Tensor:
        values = torch.as_tensor(values, dtype=dtype)
        return self.empty(tuple(values.shape), dtype=dtype).copy_(values)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
        return self.tensor(torch.randn(shape, generator=self._generator) * scale, dtype)

    def integers(self, *shape: int, low: int = -128, high: int = 127, dtype: torch.dtype = torch.int8) -> torch.Tensor:
        return self.tensor(torch.randint(low, high + 1, shape, generator=self._generator), dtype)

    def upstream(self, result: torch.Tensor) -> torch.Tensor:
        """A gradient for it."""
        return self.normal(*result.shape, dtype=result.dtype)

    def within(self, share: float, what: str = "the error") -> None:
        """Records a share of the allowed error."""
        self.worst = max(self.worst, share)
        if not share <= 1:
            raise Mismatch(f"{what} is {share:.3g} times what is allowed")

    def judge(self, what: str, ours: torch.Tensor, truth: torch.Tensor, baseline: torch.Tensor, factor: float) -> None:
        self.within(accuracy.error_share(ours, truth, baseline, factor), what)

    def compare(self, op: Callable[..., Any], *args: Any, factor: float = 2, **options: Any) -> Any:
        """Holds the op to the accuracy rule, checks that its inputs survive, and returns its result."""
        twin = getattr(reference, op.__name__)
        before = [(value, value.clone()) for value in args if isinstance(value, torch.Tensor)]
        ours = self._seeded(op, args, options)
        for value, copy in before:
            accuracy.require_equal(value, copy)
        results = (ours, self._seeded(twin, *widened((args, options))), self._seeded(twin, args, options))
        for n, (result, exact, baseline) in enumerate(zip(*map(_as_tuple, results), strict=True)):
            self.judge(f"result {n}'s error" if n else "the error", result, exact, baseline, factor)
            self.largest_error = max(self.largest_error, accuracy.largest_error(result, exact))
        return ours

    def compare_gradients(
        self, op: Callable[..., Any], *args: Any, wrt: Sequence[str] = (), factor: float = 3, **options: Any
    ) -> tuple[torch.Tensor, ...]:
        """The same for the gradients of the float tensors in `args` and of the options in `wrt`, which it returns."""
        twin = getattr(reference, op.__name__)
        given = (args, options, [self.upstream(x) for x in _as_tuple(self.compare(op, *args, **options))])
        ours = self.gradients(op, wrt, *given)
        truth, baseline = self.gradients(twin, wrt, *widened(given)), self.gradients(twin, wrt, *given)
        for n, (result, exact, usual) in enumerate(zip(ours, truth, baseline, strict=True)):
            self.judge(f"gradient {n}'s error", result, exact, usual, factor)
        return ours

    def gradients(
        self, function: Callable[..., Any], wrt: Sequence[str], args: Any, options: Any, upstream: Any
    ) -> tuple[torch.Tensor, ...]:
        args, learnt = torch_internals.trees().tree_map(_as_leaf, (args, {name: options[name] for name in wrt}))
        leaves = [
            x
            for x in torch_internals.trees().tree_leaves((args, learnt))
            if isinstance(x, torch.Tensor) and x.requires_grad
        ]
        results = _as_tuple(self._seeded(function, args, {**options, **learnt}))
        return torch.autograd.grad(results, leaves, upstream, materialize_grads=True)

    def _seeded(self, function: Callable[..., Any], args: Any, options: Any) -> Any:
        """Every call draws the same random numbers."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            return function(*args, **options)

    def forget_tensors(self) -> None:
        self._guarded.clear()
        if self.device.type == "cuda" and torch.cuda.memory_reserved(self.device) > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()  # other processes may run beside this one

    def check_guards(self) -> None:
        guards = [guard for memory in self._guarded for guard in (memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:])]
        if guards and (torch.cat(guards) != _POISON).any():
            raise Mismatch("a kernel wrote outside its tensor")


def widened(value: Any) -> Any:
    """With every float tensor and dtype in it as float64."""
    return torch_internals.trees().tree_map(
        lambda x: torch.float64 if isinstance(x, torch.dtype) else x.double() if _is_float(x) else x, value
    )


def _as_leaf(value: Any) -> Any:
    return value.detach().requires_grad_() if _is_float(value) else value


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    check: Callable[[Trial], object]
    scale: Scale

    @property
    def id(self) -> str:
        return f"{self.op}/{self.name}"


class Cases(list[Case]):
    """One op's cases."""

    def __init__(self, op: str) -> None:
        self.op = op

    def add(self, check: Callable[..., object], size: Scale = Scale.QUICK, /, **parameters: Any) -> None:
        given = ",".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in parameters.items())
        name = check.__name__ + (f"[{given}]".replace(" ", "") if given else "")
        self.append(Case(self.op, name, functools.partial(check, **parameters), size))


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped", "unsupported"]
    worst: float  # the largest share of the allowed error
    message: str
    seconds: float


def run(case: Case, device: torch.device | str) -> Outcome:
    """Runs under the settings in force, so `pk.config` chooses the target."""
    trial, start = Trial(torch.device(device), zlib.crc32(case.id.encode())), time.perf_counter()
    status: Literal["passed", "failed", "skipped", "unsupported"] = "passed"
    message = ""
    try:
        with settings.override(allocate=trial.empty):
            case.check(trial)
        trial.check_guards()
    except errors.ToolchainError as error:
        status, message = "skipped", str(error)
    except NotImplementedError as error:
        status, message = "unsupported", str(error)
    except (Mismatch, errors.Error) as error:
        status, message = "failed", str(error)
    finally:
        trial.forget_tensors()  # plans outlive the trial, and hold its allocator
    return Outcome(status, trial.worst, message, time.perf_counter() - start)
