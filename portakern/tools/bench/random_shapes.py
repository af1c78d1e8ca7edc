"""Draws sizes like those of real models."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

from portakern.tools.bench.measure import Contest, Row

HEADS = ((12, 12), (16, 16), (32, 32), (32, 8), (28, 4), (64, 8), (40, 8), (14, 2), (8, 1))
HIDDEN_SIZES = (576, 768, 1024, 1536, 2048, 3072, 3584, 4096, 5120, 8192)
LAYER_WIDTHS = (*HIDDEN_SIZES, 6144, 8960, 11008, 13824, 14336, 18944, 28672)


def random_size(chance: random.Random, least: int, most: int) -> int:
    """Even in the logarithm. Half of them are round numbers."""
    size = round(math.exp(chance.uniform(math.log(least), math.log(most))))
    return max(size // 128 * 128, least) if size > 128 and chance.random() < 0.5 else size


def row_of(table: str, set_up: Callable[..., Contest], shape: dict[str, Any]) -> Row:
    return Row(table, " ".join(f"{name}={size}" for name, size in shape.items()), functools.partial(set_up, **shape))
