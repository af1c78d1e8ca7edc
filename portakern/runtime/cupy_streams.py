"""Runs torch's work on CuPy's current stream.

torch's allocator knows a stream by its handle, and reuses freed memory on it without waiting. So two streams with work
in flight must never have one handle, as a dropped stream and the next new one would, or two threads' default streams.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from portakern.runtime import locks

_PER_THREAD_HANDLE = 2

_stand_ins = threading.local()
_busy: dict[int, Any] = {}  # streams that are kept from being destroyed, by their handles
_lock = locks.Lock()


@contextlib.contextmanager
def following(device: Any) -> Iterator[None]:
    """`device` is CuPy's."""
    if not torch.cuda.is_available():
        raise TypeError("CuPy arrays need a build of PyTorch for the same GPU, and this one sees none")
    with device:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        with _standing_in(stream, device.id) if stream.ptr == _PER_THREAD_HANDLE else _on(stream, device.id):
            yield


@contextlib.contextmanager
def _on(stream: Any, index: int) -> Iterator[None]:
    as_torch = torch.cuda.ExternalStream(stream.ptr, index) if stream.ptr else torch.cuda.default_stream(index)
    try:
        with torch.cuda.stream(as_torch):
            yield
    finally:
        if stream.ptr and isinstance(stream, sys.modules["cupy"].cuda.Stream):  # CuPy destroys only its own
            _keep_while_busy(stream)


@contextlib.contextmanager
def _standing_in(per_thread: Any, index: int) -> Iterator[None]:
    """On a stream of this thread's own, which takes its turn in the default one."""
    streams = vars(_stand_ins)
    own = streams[str(index)] = streams.get(str(index)) or sys.modules["cupy"].cuda.Stream(non_blocking=True)
    own.wait_event(per_thread.record())
    try:
        with own, _on(own, index):
            yield
    finally:
        per_thread.wait_event(own.record())


def _keep_while_busy(stream: Any) -> None:
    with _lock:
        if stream.ptr in _busy or stream.is_capturing():  # during a capture, no stream may be asked if it is done
            return
        for other in [other for other in _busy.values() if not other.is_capturing() and other.done]:
            del _busy[other.ptr]
        _busy[stream.ptr] = stream
