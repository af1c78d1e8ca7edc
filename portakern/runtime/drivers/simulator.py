"""Runs hipRTC's machine code on CPU tensors, with the instruction-set simulator in a checkout of tinygrad."""

from __future__ import annotations

import atexit
import functools
import math
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portakern.runtime import compilers
from portakern.runtime.compilers import hip_clang
from portakern.runtime.drivers import staging
from portakern.runtime.drivers.base import Device, Extent, Function, Geometry
from portakern.runtime.drivers.code_object import CodeObject
from portakern.runtime.errors import DeviceError, ToolchainError
from portakern.runtime.manifest import Manifest
from portakern.runtime.targets import KIB, Target

FAMILIES = {"gfx942": "cdna", "gfx1100": "rdna3", "gfx1201": "rdna4"}  # the simulator's names
SECONDS_FOR_A_LAUNCH = 300.0  # the first one also compiles the simulator's instructions

_SOURCE = Path("test", "mockgpu", "amd", "emu.py")
_GUARD_BYTES = 4 * KIB
_POISON = 0xFF  # NaN in every float format


def find_checkout(path: Path) -> Path:
    checkout = path.expanduser().resolve()
    if not (checkout / _SOURCE).is_file():
        raise ValueError(
            f"the simulator must be a checkout of tinygrad's repository, with {_SOURCE} in it; got {path}. "
            "tinygrad's PyPI package leaves that file out."
        )
    return checkout


def _environment() -> dict[str, str]:
    """The simulator compiles with LLVM's library. What the user has set wins."""
    found = {}
    for clang in hip_clang.llvm_tools("clang"):
        if library := _llvm_library(Path(clang).resolve().parents[1]):
            found = {"LLVM_PATH": str(library), "CC": clang}
            break
    return {**found, **os.environ, "DEV": "CPU:LLVM", "DEBUG": "0"}


def _llvm_library(prefix: Path) -> Path | None:
    """Debian's is not under its prefix, llvm-N, but in the architecture's folder beside that."""
    own, beside = prefix.glob("lib/libLLVM*.so*"), prefix.parent.glob(f"*-linux-*/lib{prefix.name.upper()}.so*")
    return min(own, default=None) or min(beside, default=None)


class Worker:
    """The simulator's process. It starts on demand, and again after a crash."""

    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, task: str, request: dict[str, Any]) -> Any:
        with self._lock:
            self.start()
            return self._exchange((task, request))

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            for stream in (self._requests, self._replies, self._log):
                stream.close()
            self._process = None

    def start(self) -> None:
        """Raises ToolchainError if the simulator does not work here."""
        if self._process is not None:
            return
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self._requests, self._replies = Connection(our_output, readable=False), Connection(our_input, writable=False)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        command = [sys.executable, str(Path(__file__).with_name("simulator_worker.py")), str(self._checkout)]
        with open(their_input, "rb") as stdin, open(their_output, "wb") as stdout:
            self._process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=self._log, env=_environment())
        try:
            self._exchange(None)
        except DeviceError as error:
            self.stop()
            raise ToolchainError(
                f"The simulator in {self._checkout} does not start ({error}). It needs a Python that this tinygrad "
                "supports, and clang with LLVM's shared library, which LLVM_PATH may name."
            ) from None

    def _exchange(self, request: tuple[str, dict[str, Any]] | None) -> Any:
        try:
            if request is not None:
                self._requests.send(request)
            if not self._replies.poll(SECONDS_FOR_A_LAUNCH):
                raise DeviceError(f"the simulator did not finish in {SECONDS_FOR_A_LAUNCH:g} s")
            status, content = self._replies.recv()
        except (EOFError, OSError):
            raise DeviceError(self._cause_of_death()) from None
        except BaseException:  # a late reply would be taken for the next launch's
            self.stop()
            raise
        if status == "done":
            return content
        raise (NotImplementedError if status == "unsupported" else DeviceError)(content)

    def _cause_of_death(self) -> str:
        assert self._process is not None
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.stop()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return f"the simulator crashed with {how}" + (f": {last_words}" if last_words else "")


_worker = functools.cache(Worker)


class SimulatedDevice(Device):
    torch_device = torch.device("cpu")
    multiprocessors = 2
    cache_bytes = 256 * KIB

    def __init__(self, target: Target, checkout: Path) -> None:
        if target.name not in FAMILIES:
            raise ValueError(f"the simulator runs {', '.join(FAMILIES)}, not {target.name}")
        self.target, self.name = target, f"{target.name} on tinygrad's simulator"
        self.worker = _worker(find_checkout(checkout))
        self.departures: set[str] = set()  # how the code that ran differs from what a GPU gets

    def compiler(self) -> compilers.Compiler:
        return compilers.native(self.target)

    def load(self, image: bytes, name: str, manifest: Manifest) -> Function:
        return SimulatedFunction(self, image, name, manifest)

    def prepare(self, code: CodeObject) -> tuple[dict[str, Any], set[str]]:
        """Returns the code as the worker takes it, and what had to change. Raises if the simulator cannot run it."""
        program = {"family": FAMILIES[self.target.name], "entry": code.entry, "code_bytes": code.code_bytes}
        prepared, changes = self.worker.ask("prepare", {**program, "code": code.memory, "registers": code.registers})
        return {**program, **prepared}, changes


class SimulatedFunction(Function):
    def __init__(self, device: SimulatedDevice, image: bytes, name: str, manifest: Manifest) -> None:
        self._device, self._code, self._name, self._manifest = device, CodeObject(image), name, manifest
        self._program, self._departures = device.prepare(self._code)

    def launcher(self, geometry: Geometry, extents: Sequence[Extent]) -> Callable[[int], None]:
        # LLVM may reserve scratch for scalar registers that it then keeps elsewhere.
        uses_scratch = self._code.scratch_bytes and self._program["may_reach_scratch"]
        if uses_scratch and math.prod(geometry.block) > self._device.target.wave_size:
            raise NotImplementedError(f"{self._name} uses scratch, which the simulator does not keep apart by wave")
        return lambda parameters: self._run(geometry, staging.parameters_at(parameters, self._manifest.size), extents)

    def _run(self, geometry: Geometry, parameters: bytes, extents: Sequence[Extent]) -> None:
        code, tensors = self._code, _GuardedCopies(parameters, extents)
        request = {
            **self._program,
            "scratch_bytes": code.scratch_bytes,
            "rsrc2": code.rsrc2(geometry),
            "user_registers": code.user_registers(),
            "grid": geometry.grid,
            "block": geometry.block,
            "packet": code.dispatch_packet(geometry),
            "arguments": code.arguments(tensors.words.tobytes(), geometry),
            "address_words": tensors.address_words,
            "tensors": tensors.memory.tobytes(),
        }
        self._device.departures |= self._departures
        memory = self._device.worker.ask("launch", request)
        if not tensors.write_back(np.frombuffer(memory, np.uint8)):
            raise DeviceError(f"{self._name} wrote outside its results on {self._device.name}")


class _GuardedCopies:
    """A launch's tensors in one buffer with NaN between them, and its parameters with offsets for addresses."""

    def __init__(self, parameters: bytes, extents: Sequence[Extent]) -> None:
        self._staged = staging.Staging(parameters, extents)
        self.memory = np.full(self._staged.size + _GUARD_BYTES * (len(self._staged.inputs) + 1), _POISON, np.uint8)
        for region in self._staged.inputs:
            if region.size:
                self.memory[self._place(region)] = region.on_host()
        self.words = np.frombuffer(parameters + bytes(-len(parameters) % 8), np.uint64).copy()
        self.address_words = [extent.word for extent in extents if self.words[extent.word]]
        for word in self.address_words:
            self.words[word] = self._offset(int(self.words[word]))

    def write_back(self, after: np.ndarray) -> bool:
        """Returns whether all but the writable tensors is as it was."""
        for region, extent in self._staged.outputs:
            staging.write_back(region, extent, after[self._place(region)])
        for region, _ in self._staged.outputs:
            self.memory[self._place(region)] = region.on_host()
        return np.array_equal(self.memory, after)

    def _offset(self, address: int) -> int:
        before = [region for region in self._staged.inputs if region.address <= address]
        return _GUARD_BYTES * len(before) + before[-1].offset + address - before[-1].address

    def _place(self, region: staging.Region) -> slice:
        start = self._offset(region.address)
        return slice(start, start + region.size)
