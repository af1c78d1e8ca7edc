"""A GGUF file's header.

The gguf package's parser trusts every count, and makes several objects for each element of an array. So one damaged
count can take it hours, and a large vocabulary takes it ten seconds.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

BIG_ENDIAN = "its byte order is big-endian: convert it with gguf's `gguf-convert-endian FILE little`"
MOST_ENTRIES = 2**22  # of one array, and of the lists of keys and of tensors. Large vocabularies have about 2**18

_STRING, _ARRAY, _UINT32 = 8, 9, 4
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MOST_DIMENSIONS, _LONGEST_NAME, _DEEPEST_ARRAY = 8, 2**16 - 1, 8


class Entry(NamedTuple):
    """A tensor's."""

    kind: int
    shape: tuple[int, ...]  # in torch's order
    start: int  # in the file
    end: int


class _Cursor:
    def __init__(self, data: Any) -> None:
        self.data, self.place = data, 0

    def skip(self, size: int) -> int:
        start, self.place = self.place, self.place + size
        if self.place > len(self.data):
            raise ValueError(f"its header is damaged or cut off: what starts at byte {start} ends after the file")
        return start

    def number(self, code: str) -> int:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, code: str, what: str, most: int, least: int = 0) -> int:
        start, count = self.place, self.number(code)
        if not least <= count <= most:
            raise ValueError(f"its header is damaged: {what} at byte {start} must be {least} to {most}, got {count}")
        return count

    def text(self, length: int) -> str:
        return self.data[self.skip(length) : self.place].decode(errors="replace")

    def name(self) -> str:
        return self.text(self.count("Q", "a name's length", _LONGEST_NAME, 1))

    def values(self, kind: int, count: int = 1, depth: int = 0) -> list[Any]:
        if kind in _SCALARS:
            layout = struct.Struct(f"<{count}{_SCALARS[kind]}")
            return list(layout.unpack_from(self.data, self.skip(layout.size)))
        if kind == _STRING:
            return [self.text(self.count("Q", "a string's length", 2**26)) for _ in range(count)]
        if kind == _ARRAY and depth < _DEEPEST_ARRAY:
            return [
                self.values(self.number("I"), self.count("Q", "an array's length", MOST_ENTRIES), depth + 1)
                for _ in range(count)
            ]
        raise ValueError(f"its header is damaged: the value at byte {self.place} has type {kind}")


def parse(data: Any, block_sizes: Mapping[Any, tuple[int, int]]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors. Raises ValueError if the header is damaged, or a tensor lies outside the file.

    Args:
        block_sizes: for each type of tensor, the elements and the bytes of one block.
    """
    cursor = _Cursor(data)
    if data[:4] != b"GGUF":
        raise ValueError("it does not start with 'GGUF'")
    cursor.skip(4)
    if (version := cursor.number("I")) not in (2, 3):
        raise ValueError(BIG_ENDIAN if version in (2 << 24, 3 << 24) else f"its version must be 2 or 3, got {version}")
    tensors, keys = (cursor.count("Q", f"the number of {what}", MOST_ENTRIES) for what in ("tensors", "keys"))

    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key, kind = cursor.name(), cursor.number("I")
        if key in metadata or (key == "general.alignment" and kind != _UINT32):
            raise ValueError(f"its header is damaged: {key!r} comes twice, or has the wrong type")
        metadata[key] = cursor.count("I", key, 2**31, 1) if key == "general.alignment" else cursor.values(kind)[0]

    entries = {}
    for _ in range(tensors):
        if (name := cursor.name()) in entries:
            raise ValueError(f"its header is damaged: tensor {name!r} comes twice")
        sizes = [cursor.number("Q") for _ in range(cursor.count("I", "a tensor's rank", _MOST_DIMENSIONS))]
        if (kind := cursor.number("I")) not in block_sizes:
            raise ValueError(f"tensor {name!r} has type {kind}, which this release of gguf does not know")
        (elements, length), offset = block_sizes[kind], cursor.number("Q")
        if math.prod(sizes[:1]) % elements:
            raise ValueError(f"tensor {name!r} has rows of {math.prod(sizes[:1])}, and blocks of {elements}")
        entries[name] = Entry(kind, tuple(sizes[::-1]), offset, offset + math.prod(sizes) * length // elements)

    alignment = metadata.get("general.alignment", 32)
    start = cursor.place + -cursor.place % alignment
    entries = {name: each._replace(start=start + each.start, end=start + each.end) for name, each in entries.items()}
    for name, entry in entries.items():
        if entry.end > len(data):
            raise ValueError(f"it is cut off: tensor {name!r} ends at byte {entry.end}, and the file at {len(data)}")
    # With too low a count, the others' data would be read from the wrong place.
    is_longer = len(data) > max((entry.end for entry in entries.values()), default=start) + alignment
    if is_longer and 0 < cursor.number("Q") <= _LONGEST_NAME:
        raise ValueError(f"its header is damaged: it counts {tensors} tensors, and lists more")
    return metadata, entries
