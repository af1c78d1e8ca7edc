"""Checks a GGUF file's header before the gguf package parses it.

That parser trusts every count, and makes an object for each element of an array, so one damaged count can take hours.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any

BIG_ENDIAN = "its byte order is big-endian: convert it with gguf's `gguf-convert-endian FILE little`"
MOST_ENTRIES = 2**22  # of one array, and of the lists of keys and of tensors. Large vocabularies have about 2**18

_STRING, _ARRAY, _UINT32 = 8, 9, 4
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MOST_DIMENSIONS, _LONGEST_NAME, _DEEPEST_ARRAY = 8, 2**16 - 1, 8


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

    def name(self) -> str:
        start = self.skip(self.count("Q", "a name's length", _LONGEST_NAME, 1))
        return bytes(self.data[start : self.place]).decode()

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _SCALAR_BYTES:
            self.skip(count * _SCALAR_BYTES[kind])
        elif kind == _STRING:
            for _ in range(count):
                self.skip(self.number("Q"))
        elif kind == _ARRAY and depth < _DEEPEST_ARRAY:
            for _ in range(count):
                self.skip_values(self.number("I"), self.count("Q", "an array's length", MOST_ENTRIES), depth + 1)
        else:
            raise ValueError(f"its header is damaged: the value at byte {self.place} has type {kind}")


def check(data: Any, block_sizes: Mapping[Any, tuple[int, int]]) -> None:
    """Raises ValueError unless the header can be walked, and its tensors lie inside the file.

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

    alignment = 32
    for _ in range(keys):
        key, kind = cursor.name(), cursor.number("I")
        if (key, kind) == ("general.alignment", _UINT32):
            alignment = cursor.count("I", key, 2**31, 1)
        else:
            cursor.skip_values(kind)

    ends = {}
    for _ in range(tensors):
        name = cursor.name()
        size = math.prod(cursor.number("Q") for _ in range(cursor.count("I", "a tensor's rank", _MOST_DIMENSIONS)))
        if (kind := cursor.number("I")) not in block_sizes:
            raise ValueError(f"tensor {name!r} has type {kind}, which this release of gguf does not know")
        elements, length = block_sizes[kind]
        ends[name] = cursor.number("Q") + size * length // elements

    start = cursor.place + -cursor.place % alignment
    for name, end in ends.items():
        if start + end > len(data):
            raise ValueError(f"it is cut off: tensor {name!r} ends at byte {start + end}, and the file at {len(data)}")
    # With too low a count, the others' data would be read from the wrong place.
    is_longer = len(data) > start + max(ends.values(), default=0) + alignment
    if is_longer and 0 < cursor.number("Q") <= _LONGEST_NAME:
        raise ValueError(f"its header is damaged: it counts {tensors} tensors, and lists more")
