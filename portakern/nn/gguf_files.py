"""GGUF files: their parts, metadata and tensors."""

from __future__ import annotations

import math
import mmap
import os
import re
from typing import Any, NamedTuple

import numpy

from portakern.nn import gguf_header
from portakern.runtime.errors import ToolchainError


class Stored(NamedTuple):
    """A tensor as it lies in its file."""

    kind: str  # as in "Q4_K"
    shape: tuple[int, ...]
    rows: numpy.ndarray  # uint8 [..., a row's bytes]


class Contents(NamedTuple):
    paths: list[str]
    metadata: dict[str, Any]  # the first part's
    tensors: dict[str, Stored]


def gguf_package() -> Any:
    try:
        import gguf
    except ImportError:
        raise ToolchainError("GGUF files need the gguf package: install portakern with its `gguf` extra.") from None
    return gguf


def read_gguf(path: str | os.PathLike[str]) -> Any:
    """gguf.GGUFReader(path), but a damaged file gives a ValueError, and any part of a split model gives all of it.

    `.tensors` then has the tensors of every part, and the rest is the first part's.
    """
    readers = []
    for part in contents(path).paths:
        try:
            readers.append(gguf_package().GGUFReader(part))
        except (ValueError, IndexError, KeyError) as error:
            raise ValueError(f"{part} cannot be read as GGUF: {error}") from None
    readers[0].tensors = [tensor for reader in readers for tensor in reader.tensors]
    return readers[0]


def contents(path: str | os.PathLike[str]) -> Contents:
    """Of all the parts, given any. The tensors are mapped, not read."""
    given = _read_part(path := os.fspath(path))
    count = given.metadata.get("split.count", 1)
    if count < 2:
        return given
    named = re.fullmatch(r"(.*)-(\d{5})-of-\d{5}(\.gguf)", path, re.IGNORECASE | re.DOTALL)
    if not named:
        raise ValueError(f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05d}.gguf")
    paths = [f"{named[1]}-{number:05d}-of-{count:05d}{named[3]}" for number in range(1, count + 1)]
    if missing := [part for part in paths if not os.path.exists(part)]:
        raise FileNotFoundError(f"{path} is one of {count} parts, and these are missing: {', '.join(missing)}")

    parts = [given if part == path else _read_part(part) for part in paths]
    total = parts[0].metadata.get("split.tensors.count")
    for number, part in enumerate(parts):
        if [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")] != [number, count, total]:
            raise ValueError(f"{paths[number]} is not part {number + 1} of this model's {count}")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    listed = sum(len(part.tensors) for part in parts)
    if len(tensors) != listed or total not in (None, listed):
        raise ValueError(f"the parts of {path} must hold {total} tensors once each, got {len(tensors)} in {listed}")
    return Contents(paths, parts[0].metadata, tensors)


def _read_part(path: str) -> Contents:
    gguf, tensors = gguf_package(), {}
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        metadata, entries = gguf_header.parse(data, gguf.GGML_QUANT_SIZES)
        for name, (kind, shape, start, end) in entries.items():
            elements, length = gguf.GGML_QUANT_SIZES[kind]
            width = math.prod(shape[-1:]) // elements * length
            rows = numpy.frombuffer(data, numpy.uint8, end - start, start).reshape(*shape[:-1], width)
            tensors[name] = Stored(gguf.GGMLQuantizationType(kind).name, shape, rows)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as GGUF: {error}") from None
    return Contents([path], metadata, tensors)
