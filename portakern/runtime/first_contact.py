"""A lowering that has never met hardware passes the self-test on a GPU before it is used there, or gives way to an
older one. The kernel cache remembers what the GPU answered."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from portakern.runtime import cache, locks, self_test
from portakern.runtime.cache import Binary
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.errors import DeviceError, Error
from portakern.runtime.targets import Target

_lock = locks.Lock()


@dataclass(frozen=True)
class Outcome:
    target: Target  # the lowering to use
    is_tested: bool  # whether that one has passed
    failures: tuple[str, ...] = ()  # of the newer ones

    @property
    def summary(self) -> str:
        state = "passed" if self.is_tested else "not needed" if self.target.has_met_hardware else "not run yet"
        return f"{state}, with {self.target.instructions}" if self.failures else state


def settle(gpu: Gpu, wanted: Target, keeps_products: bool = False) -> Outcome:
    """The first lowering from `wanted` down that passes. If none does, raises a `pk.Error`.

    With `keeps_products`, only those with the same kind of product are tried.
    """
    if wanted.has_met_hardware:
        return Outcome(wanted, is_tested=False)
    failures: list[Error] = []
    with _lock:
        for target in _candidates(wanted, keeps_products):
            if target not in gpu.verdicts:
                gpu.verdicts[target] = None if target.has_met_hardware else _verdict(gpu, target)
            if (failure := gpu.verdicts[target]) is None:
                break
            failures.append(failure)
        else:
            raise type(failures[-1])("\n".join(dict.fromkeys(map(str, failures))))
    outcome = Outcome(target, not target.has_met_hardware, tuple(str(error).partition("\n")[0] for error in failures))
    if failures:
        warnings.warn(
            f"portakern uses {target.instructions} on {target.name}, which is slower. {' '.join(outcome.failures)} "
            "Please report this, with the file that `portakern matrix --target gpu --save FILE` writes.",
            stacklevel=1,
        )
    return outcome


def recall(gpu: Gpu, wanted: Target, keeps_products: bool = False) -> Outcome:
    """What is known so far. It builds and launches nothing."""
    outcome = Outcome(wanted, is_tested=False)
    for target in _candidates(wanted, keeps_products):
        outcome = replace(outcome, target=target)
        if target.has_met_hardware or not _is_known(gpu, target):
            break
        if (failure := gpu.verdicts[target]) is None:
            return replace(outcome, is_tested=True)
        outcome = replace(outcome, failures=(*outcome.failures, str(failure).partition("\n")[0]))
    else:
        raise DeviceError(" ".join(outcome.failures))
    return outcome


def _candidates(wanted: Target, keeps_products: bool) -> list[Target]:
    return [target for target in wanted.and_older() if target.matrix == wanted.matrix or not keeps_products]


def _key(gpu: Gpu, target: Target) -> list[str]:
    compiler = gpu.compiler()
    builds = (part for text in self_test.kernel_sources(target).values() for part in compiler.key(text, target))
    return ["self-test", gpu.name, gpu.driver, *builds]


def _is_known(gpu: Gpu, target: Target) -> bool:
    if target not in gpu.verdicts:
        try:
            remembered = cache.get(_key(gpu, target))
        except Error:  # it has no compiler
            return False
        if remembered is None:
            return False
        gpu.verdicts[target] = DeviceError(remembered.log) if remembered.log else None
    return True


def _verdict(gpu: Gpu, target: Target) -> Error | None:
    """Only what the GPU itself did is kept on disk. A refusal to build, load or launch may pass, so it is not."""
    subject = f"With {target.instructions}, the {gpu.name} ({target.name})"
    faults: list[Error] = []

    def run() -> Binary:
        try:
            with gpu.outside_capture():
                wrong = self_test.wrong_answers(gpu, target)
        except self_test.FaultError as fault:
            faults.append(fault)
            return Binary(b"", f"{subject} failed during a self-test: {fault}.")
        return Binary(b"", f"{subject} gets known {', '.join(wrong)} wrong." if wrong else "")

    try:
        failure = cache.get_or_build(_key(gpu, target), run).log
    except Error as error:
        return type(error)(f"{subject} cannot run a self-test: {error}")
    if faults:
        gpu.verdicts[target] = DeviceError(failure)
        raise DeviceError(f"{failure} Start the program again: it will then use older instructions.") from faults[0]
    return DeviceError(failure) if failure else None
