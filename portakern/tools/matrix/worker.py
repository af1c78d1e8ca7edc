"""A process for the matrix's steps. A wild kernel or a GPU's driver may end it, and that must cost one case only."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from portakern.runtime.errors import ToolchainError

SECONDS_FOR_A_STEP = 1200.0
_SECONDS_TO_EXIT = 5.0


class StepError(Exception):
    """A step raised, crashed or hung."""


class Worker:
    """`is_usable` runs there after each step. A fault on a GPU spoils every later call in the process."""

    def __init__(self, threads: int, is_usable: Callable[[], bool]) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU's runtime does not survive a fork
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, threads, is_usable), daemon=True)
        with theirs:
            self._process.start()

    def begin(self, step: Callable[[], Any]) -> None:
        self._began = time.monotonic()
        with contextlib.suppress(ConnectionError):  # `outcome` tells how the process ended
            self.connection.send(step)

    def seconds_left(self) -> float:
        return self._began + SECONDS_FOR_A_STEP - time.monotonic()

    def outcome(self) -> Any:
        """Once there is an answer, or no time left: the step's value, or a ToolchainError, MemoryError or StepError.

        The connection is closed afterwards if the process can take no more steps.
        """
        if not self.connection.poll():
            self.stop(wait=False)
            return StepError(f"did not finish in {SECONDS_FOR_A_STEP:g} s")
        try:
            value, is_usable = self.connection.recv()
        except (EOFError, OSError):
            status = self.stop()
            return StepError(f"the process crashed: {signal.strsignal(-status) if status < 0 else f'status {status}'}")
        if not is_usable:
            self.stop()
        return value

    def stop(self, wait: bool = True) -> int:
        """Returns the exit status."""
        self.connection.close()
        try:
            self._process.join(_SECONDS_TO_EXIT if wait else 0)
        finally:
            self._process.kill()
            self._process.join()
        return self._process.exitcode or 0


def _serve(connection: Connection, threads: int, is_usable: Callable[[], bool]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    os.dup2(2, 1)  # standard output is the report's
    torch.set_num_threads(threads)
    while True:
        try:
            step = connection.recv()
        except EOFError:
            return
        connection.send((_outcome_of(step), is_usable()))


def _outcome_of(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except ToolchainError as error:
        return ToolchainError(str(error))
    except torch.OutOfMemoryError as error:
        return MemoryError(". ".join(str(error).split(". ")[:2]))
    except Exception as error:
        return StepError(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
