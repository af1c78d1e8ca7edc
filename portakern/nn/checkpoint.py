"""An int8 layer's entries in a state dict. docs/models.md describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from portakern.ops.int8.weight import by_block, check_block, check_weight
from portakern.weights import Int8Weight

FORMAT, VALUES, SCALES = KEYS = ("weight_format", "weight_values", "weight_scales")
_MODES = ("row", "block", "15bit", "float")  # a mode is stored as its place here
_MODES_IN_VERSION = {1: 3, 2: 4}  # a layer is stored in the oldest that has its mode


class Format(NamedTuple):
    """What `weight_format` holds after the version, which decides how the rest is read."""

    in_features: int
    weight_block: int | None
    rotated: bool
    activations: str
    block: int

    def encode(self) -> torch.Tensor:
        mode = _MODES.index(self.activations)
        version = min(version for version, modes in _MODES_IN_VERSION.items() if mode < modes)
        fields = [version, self.in_features, self.weight_block or 0, self.rotated, mode, self.block]
        return torch.tensor(fields, dtype=torch.int32, device="cpu")

    @classmethod
    def decode(cls, stored: torch.Tensor) -> Format:
        if stored.is_meta or stored.dtype != torch.int32:
            raise ValueError(f"{FORMAT} must hold int32 values, got {stored.dtype} on {stored.device}")
        version, *fields = stored.flatten().tolist() or [None]
        if version not in _MODES_IN_VERSION:
            newest = max(_MODES_IN_VERSION)
            raise ValueError(f"this release reads int8 formats up to {newest}, got {version}: upgrade portakern")
        if len(fields) != 5 or fields[2] not in (0, 1) or fields[3] not in range(_MODES_IN_VERSION[version]):
            raise ValueError(f"{FORMAT} is damaged: {[version, *fields]}")
        in_features, weight_block, rotated, mode, block = fields
        check_block("the activations' block", block)
        return cls(in_features, weight_block or None, bool(rotated), _MODES[mode], block)


def read(entries: Mapping[str, torch.Tensor], shape: tuple[int, int]) -> tuple[Int8Weight, Format]:
    """One layer's entries as a weight of that [N, K]. Raises unless they are whole and fit together."""
    if missing := [key for key in KEYS if key not in entries]:
        raise ValueError(f"the checkpoint lacks its {' and '.join(missing)}")
    form = Format.decode(entries[FORMAT])
    values, scales = entries[VALUES], entries[SCALES]
    check_weight(Int8Weight(values, scales, *form[:3]))
    weight = Int8Weight(values.contiguous(), by_block(scales), *form[:3])
    if weight.shape != shape:
        raise ValueError(f"its shape must be {list(shape)}, got {list(weight.shape)}")
    return weight, form


def guard() -> torch.Tensor:
    """A `weight` that fits no float layer. Transformers makes up a missing one, but refuses one of the wrong shape."""
    return torch.zeros(1, dtype=torch.int8, device="cpu")


def is_guard(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (1,)
