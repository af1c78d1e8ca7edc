"""A process for the matrix's steps. A wild kernel or a GPU's driver may end it, and that must cost one case only."""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from portakern.runtime.errors import ToolchainError

SECONDS_FOR_A_STEP = 1200.0
_SECONDS_TO_EXIT = 5.0

_Value = TypeVar("_Value")


class StepError(Exception):
    """A step raised, crashed or hung."""


class Worker:
    def __init__(self) -> None:
        self._process: Any = None

    def call(self, step: Callable[..., _Value], *args: Any) -> _Value:
        """Raises ToolchainError if the step does, and StepError for anything else that goes wrong."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # a GPU's runtime does not survive a fork
            self._connection, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            self._process = process
            theirs.close()
        try:
            self._connection.send((step, args))
            if not self._connection.poll(SECONDS_FOR_A_STEP):
                self.stop(wait=False)
                raise StepError(f"did not finish in {SECONDS_FOR_A_STEP:g} s")
            error, value = self._connection.recv()
        except (EOFError, OSError):
            status = self.stop()
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise StepError(f"the process crashed: {how}") from None
        if error is not None:
            raise error
        return value

    def stop(self, wait: bool = True) -> int:
        """Returns the exit status. The next call starts a new process."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._connection.close()
        try:
            process.join(_SECONDS_TO_EXIT if wait else 0)
        finally:
            process.kill()
            process.join()
        return process.exitcode


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    os.dup2(2, 1)  # standard output is the report's
    while True:
        try:
            step, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((None, step(*args)))
        except ToolchainError as error:
            connection.send((ToolchainError(str(error)), None))
        except Exception as error:
            connection.send((StepError(f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}"), None))
