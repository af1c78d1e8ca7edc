"""Seeded random shapes like those of real models, to find cliffs between the fixed rows."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterable
from typing import Any

from portakern.bench import attention, int8, inverse, softmax
from portakern.bench.measure import Contest, Result, Row

CLIFF = 0.8  # of the best peer's speed

_LIMITS = ("copy",)  # what no peer reaches either
_HEADS = ((12, 12), (16, 16), (32, 32), (32, 8), (28, 4), (64, 8), (40, 8), (14, 2), (8, 1))
_HIDDEN_SIZES = (576, 768, 1024, 1536, 2048, 3072, 3584, 4096, 5120, 8192)
_LAYER_WIDTHS = (*_HIDDEN_SIZES, 6144, 8960, 11008, 13824, 14336, 18944, 28672)

_Drawn = tuple[str, Callable[..., Contest], dict[str, Any]]


def rows(op: str, count: int) -> list[Row]:
    """A longer sweep begins with the shorter one's rows."""
    chance = random.Random(f"{op} 0")
    drawn = (_DRAWS[op](chance) for _ in range(count))
    return [
        Row(table, " ".join(f"{name}={size}" for name, size in shape.items()), functools.partial(set_up, **shape))
        for table, set_up, shape in drawn
    ]


def cliffs(results: Iterable[Result]) -> list[tuple[float, str, Result]]:
    """The ratio, the best peer and the row, with the worst first."""
    ratios = ((row, [(x, peer) for peer, x in row.speedups.items() if peer not in _LIMITS]) for row in results)
    against_best = [(*min(peers), row) for row, peers in ratios if peers]
    return sorted((entry for entry in against_best if entry[0] < CLIFF), key=lambda entry: entry[0])


def _size(chance: random.Random, least: int, most: int) -> int:
    """Even in the logarithm. Half of them are round numbers."""
    size = round(math.exp(chance.uniform(math.log(least), math.log(most))))
    return max(size // 128 * 128, least) if size > 128 and chance.random() < 0.5 else size


def _attention(chance: random.Random) -> _Drawn:
    H, Hkv = chance.choice(_HEADS)
    heads = {"H": H, "Hkv": Hkv, "D": chance.choice((64, 64, 80, 96, 128, 128, 128, 256))}
    kind = chance.choice(("forward", "backward", "decode"))
    if kind == "decode":
        Tk = _size(chance, 512, 65536)
        return "decode", attention.decode, {"B": _size(chance, 1, min(2**17 // Tk, 128)), "Tk": Tk, **heads}
    T = _size(chance, 256, 8192)
    shape = {"B": _size(chance, 1, 2**14 // T), "T": T, **heads, "causal": chance.random() < 0.75}
    return f"attention {kind}", getattr(attention, kind), shape


def _softmax(chance: random.Random) -> _Drawn:
    width, kind = _size(chance, 32, 262144), chance.choice(("forward", "backward"))
    shape = {"rows": _size(chance, 2**20, 2**28) // width, "width": width}
    return f"softmax {kind}", getattr(softmax, kind), shape


def _int8(chance: random.Random) -> _Drawn:
    sides = [chance.choice(_HIDDEN_SIZES), chance.choice(_LAYER_WIDTHS)]
    chance.shuffle(sides)
    shape = {"M": _size(chance, 1, 8192), "N": sides[0], "K": sides[1]}
    if chance.random() < 0.5:
        return "int8_matmul", int8.matmul, shape
    return "int8_linear, rotated rows", functools.partial(int8.layer, rotate=True), shape


def _inverse(chance: random.Random) -> _Drawn:
    C = chance.choice((16, 32, 64, 64, 128))
    T = _size(chance, 512, 16384) // C * C
    return (
        "inverse",
        inverse.inverse,
        {"B": _size(chance, 1, 2**15 // T), "T": T, "H": chance.choice(_HEADS)[0], "C": C},
    )


_DRAWS = {"attention": _attention, "softmax": _softmax, "int8": _int8, "inverse": _inverse}
