"""Reads a compiled kernel's parameter list, which kernels/pk/manifest.h leaves in its binary."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass

import torch

from portakern.runtime.errors import CompileError

_MAGIC = struct.pack("<2I", 0x9E4B50D1, 0x7F6D616E)
_HEAD = struct.Struct("<6i")
_RECORD = struct.Struct("<8i")
_CAPACITY, _NAME_BYTES = 64, 32  # parameters, and room for each one's name

_DTYPES = {
    0: None,
    1: torch.bool,
    2: torch.float16,
    3: torch.bfloat16,
    4: torch.float32,
    5: torch.float64,
    11: torch.int8,
    12: torch.int16,
    14: torch.int32,
    18: torch.int64,
    21: torch.uint8,
    22: torch.uint16,
    24: torch.uint32,
    28: torch.uint64,
}


class Kind(enum.IntEnum):
    SCALAR = 0
    POINTER = 1
    TENSOR = 2
    SOURCE = 3
    MAPPED_SOURCE = 4
    JOBS = 5


@dataclass(frozen=True)
class Parameter:
    name: str  # empty unless PK_FIELDS declares it
    kind: Kind
    dtype: torch.dtype | None  # None for void
    offset: int  # in a struct of all the parameters
    size: int
    rank: int
    writable: bool
    box: tuple[int, int]  # the rows and columns of one copy from a source


@dataclass(frozen=True)
class Manifest:
    threads: int  # 0 if the kernel does not say
    shared_bytes: int
    takes_struct: bool
    parameters: tuple[Parameter, ...]
    size: int  # of the parameters together
    starts_early: bool = False  # it waits for the kernel before it, so its launch need not
    resident_blocks: int = 0  # on one multiprocessor; 0 if the kernel does not say


def read(image: bytes) -> Manifest:
    start = image.find(_MAGIC)
    if start < 0:
        raise CompileError("the compiler left the kernel's manifest out of the binary")
    start += len(_MAGIC)
    threads, resident, shared_bytes, takes_struct, starts_early, count = _HEAD.unpack_from(image, start)
    paths = image[start + _HEAD.size + _CAPACITY * _RECORD.size :][: _CAPACITY * _NAME_BYTES].split(b" ")[:count]
    parameters, end, widest = [], 0, 1
    for n, name in enumerate(_shortest_names([path.decode() for path in paths])):
        record = _RECORD.unpack_from(image, start + _HEAD.size + n * _RECORD.size)
        kind, dtype, size, alignment, rank, writable, box_rows, box_cols = record
        offset = end + -end % alignment
        parameters.append(
            Parameter(name, Kind(kind), _DTYPES[dtype], offset, size, rank, bool(writable), (box_rows, box_cols))
        )
        end, widest = offset + size, max(widest, alignment)
    size = end + -end % widest
    return Manifest(threads, shared_bytes, bool(takes_struct), tuple(parameters), size, bool(starts_early), resident)


def _shortest_names(paths: list[str]) -> list[str]:
    """A nested struct's field goes by its own name, unless another has that too. Then `a.values` is `a_values`."""
    own = [path.rpartition(".")[2] for path in paths]
    return [
        path.replace(".", "_") if name and own.count(name) > 1 else name for path, name in zip(paths, own, strict=True)
    ]
