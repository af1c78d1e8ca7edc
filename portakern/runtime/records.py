"""A record of calls: one line of JSON for each, with all that chooses its kernels and none of its data."""

from __future__ import annotations

import fcntl
import json
import operator
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from portakern.runtime import locks

FORMAT_VERSION = 1
ALIGNMENT_BYTES = 16
LONGEST_LINE = 2**24  # bytes; a line may hold a kernel's source


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    misalignment: int  # its address modulo ALIGNMENT_BYTES

    def __post_init__(self) -> None:
        counts = (*self.shape, *self.strides, self.misalignment)
        if not isinstance(self.dtype, torch.dtype) or len(self.shape) != len(self.strides):
            raise ValueError("a tensor needs a dtype, and a stride for each dimension")
        if not all(0 <= operator.index(count) < 2**63 for count in counts):
            raise ValueError("a tensor's sizes and strides must be from 0 to 2**63")


@dataclass(frozen=True)
class Call:
    """Of a registered op, or of a user's kernel if it has a source. A kernel's arguments are its defines."""

    name: str
    arguments: dict[str, Any]  # by name, so that an op may gain others; those that are None are left out
    config: dict[str, Any]  # for pk.config
    tf32: bool
    deterministic: bool
    source: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.arguments, dict) and isinstance(self.config, dict)):
            raise ValueError("a call needs a name, arguments and a config")


class Writer:
    """Adds the calls that a file lacks. Any number of threads and processes may share the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, locks.Lock()
        self._known: set[int] = set()  # hashes of lines
        self._read_bytes = 0

    def add(self, call: Call) -> None:
        fields = {name: value for name, value in asdict(call).items() if value is not None}
        line = json.dumps({"format": FORMAT_VERSION, **fields}, default=_encoded).encode()
        if hash(line) in self._known:
            return
        if len(line) >= LONGEST_LINE:
            raise ValueError(f"a call of {call.name} takes over {LONGEST_LINE >> 20} MiB, so it cannot be recorded")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self._path.open("a+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock's, a forked child does not inherit it
            self._catch_up(file)
            if hash(line) not in self._known:
                _append(file, line + b"\n")
                self._known.add(hash(line))

    def _catch_up(self, file: BinaryIO) -> None:
        """Reads what others wrote, which also refuses a file that is something else."""
        if file.seek(0, os.SEEK_END) < self._read_bytes:  # someone has emptied it
            self._known, self._read_bytes = set(), 0
        file.seek(self._read_bytes)
        for line in filter(None, map(bytes.strip, _lines(file))):
            _parse(line, str(self._path))
            self._known.add(hash(line))
        self._read_bytes = file.tell()


def read(path: Path) -> dict[str, Call]:
    """The calls, by where each is in the file. Raises ValueError if any is damaged."""
    with path.open("rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        lines = ((f"line {n} of {path}", line) for n, line in enumerate(_lines(file), 1) if line.strip())
        return {place: _parse(line, place) for place, line in lines}


def _lines(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.readline(LONGEST_LINE), b"")


def _append(file: Any, data: bytes) -> None:
    """All of it or none, as on a full disk."""
    size = file.tell()
    if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # as an editor may leave it
        data = b"\n" + data
    try:
        while data:
            data = data[file.raw.write(data) :]
    except BaseException:
        file.raw.truncate(size)
        raise


def _parse(line: bytes, place: str) -> Call:
    try:
        fields = json.loads(line, object_hook=_decoded)
        version = fields.pop("format")
        if version == FORMAT_VERSION:
            return Call(**fields)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"{place} is damaged, or is not a record of calls such as PORTAKERN_RECORD makes") from None
    raise ValueError(f"{place} has format {version!r}, not {FORMAT_VERSION}: upgrade portakern")


def _encoded(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"torch.dtype": str(value).removeprefix("torch.")}
    return operator.index(value)  # NumPy's integers


def _decoded(fields: dict[str, Any]) -> Any:
    if "torch.dtype" in fields:
        dtype = vars(torch)[fields["torch.dtype"]]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{dtype} is no dtype")
        return dtype
    return Layout(**fields) if fields.keys() == {"dtype", "shape", "strides", "misalignment"} else fields
