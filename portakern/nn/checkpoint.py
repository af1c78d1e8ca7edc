"""A quantised layer's entries in a state dict. docs/models.md describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from portakern.ops.int8.linear import BY_ROWS
from portakern.ops.int8.weight import by_block, check_block, check_weight
from portakern.weights import Int8Weight, PackedWeight, packing, weight_of

FORMAT, VALUES, SCALES = KEYS = ("weight_format", "weight_values", "weight_scales")
_MODES = ("row", "block", "15bit", "float", BY_ROWS)  # a mode is stored as its place here
_MODES_IN_VERSION = {1: 3, 2: 5}  # a layer is stored in the oldest that can express it
_KINDS = {kind.number: name for name, kind in packing.TYPES.items()}


class Format(NamedTuple):
    """What `weight_format` holds after the version, which decides how the rest is read."""

    in_features: int
    weight_block: int | None
    rotated: bool
    activations: str
    block: int
    kind: str | None = None  # these two are a packed weight's
    is_wide: bool | None = None

    @property
    def of_weight(self) -> tuple[Any, ...]:
        """As `Weight.form`."""
        return self.in_features, self.weight_block or 0, self.rotated, self.kind, self.is_wide

    def encode(self, oldest: int = 1) -> torch.Tensor:
        mode = _MODES.index(self.activations)
        version = oldest if mode < _MODES_IN_VERSION[1] and self.kind is None else 2
        fields = [version, self.in_features, self.weight_block or 0, self.rotated, mode, self.block]
        if self.kind is not None:
            fields += [packing.TYPES[self.kind].number, bool(self.is_wide)]
        return torch.tensor(fields, dtype=torch.int32, device="cpu")

    @classmethod
    def decode(cls, stored: torch.Tensor) -> Format:
        if stored.is_meta or stored.dtype != torch.int32:
            raise ValueError(f"{FORMAT} must hold int32 values, got {stored.dtype} on {stored.device}")
        version, *fields = stored.flatten().tolist() or [None]
        if version not in _MODES_IN_VERSION:
            newest = max(_MODES_IN_VERSION)
            raise ValueError(f"this release reads int8 formats up to {newest}, got {version}: upgrade portakern")
        is_packed = version > 1 and len(fields) == 7 and fields[1:3] == [0, 0] and fields[5] in _KINDS
        modes = range(_MODES_IN_VERSION[version] - (version > 1 and not is_packed))
        if not (is_packed or len(fields) == 5) or fields[2] not in (0, 1) or fields[3] not in modes:
            raise ValueError(f"{FORMAT} is damaged: {[version, *fields]}")
        in_features, weight_block, rotated, mode, block = fields[:5]
        check_block("the activations' block", block)
        form = cls(in_features, weight_block or None, bool(rotated), _MODES[mode], block)
        return form._replace(kind=_KINDS[fields[5]], is_wide=bool(fields[6])) if is_packed else form


def read(entries: Mapping[str, torch.Tensor], shape: tuple[int, ...]) -> tuple[Int8Weight | PackedWeight, Format]:
    """One layer's entries as a weight of that shape. Raises unless they are whole and fit together."""
    if missing := [key for key in KEYS if key not in entries]:
        raise ValueError(f"the checkpoint lacks its {' and '.join(missing)}")
    form = Format.decode(entries[FORMAT])
    values, scales = entries[VALUES], entries[SCALES]
    check_weight(weight_of(values, scales, *form.of_weight))
    weight = weight_of(values.contiguous(), by_block(scales), *form.of_weight)
    if weight.shape != shape:
        raise ValueError(f"its shape must be {list(shape)}, got {list(weight.shape)}")
    return weight, form


def guard() -> torch.Tensor:
    """A `weight` that fits no float layer. Transformers makes up a missing one, but refuses one of the wrong shape."""
    return torch.zeros(1, dtype=torch.int8, device="cpu")


def is_guard(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (1,)
