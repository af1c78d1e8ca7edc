"""`pk.quantize_model`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from portakern import nn
from portakern.ops.int8.linear import mode_for
from portakern.ops.int8.weight import Int8Weight, quantize

_Model = TypeVar("_Model", bound=torch.nn.Module)


def quantize_model(
    model: _Model,
    *,
    activations: str | None = None,
    rotate: bool = True,
    skip: Iterable[str] = ("lm_head",),
    overrides: Mapping[str, str | None] | None = None,
) -> _Model:
    """Replaces the model's linear layers by pk.nn.Int8Linear, in place, and returns it.

    Args:
        activations: the mode of `pk.int8_linear`.
        skip: layers to leave alone, as globs over their whole names or as last names.
        overrides: {glob: mode}; the first match wins.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    skipped, modes = [skip] if isinstance(skip, str) else list(skip or ()), dict(overrides or {})
    for mode in (activations, *modes.values()):
        mode_for(rotate, mode)

    # Everything is quantised before anything is replaced, so that a failure leaves the model as it was.
    weights: dict[Any, Int8Weight] = {}
    layers: dict[str, nn.Int8Linear] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not name or not nn.is_linear(module) or any(_matches(name, pattern) for pattern in skipped):
            continue
        matrix = nn.matrix_of(module)
        tie = (id(module.weight), matrix.stride()) if isinstance(module.weight, torch.nn.Parameter) else name
        try:
            weights[tie] = weights.get(tie) or quantize(matrix, rotate=rotate)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        mode = next((mode for pattern, mode in modes.items() if _matches(name, pattern)), activations)
        layers[name] = nn.Int8Linear.replacing(module, weights[tie], activations=mode)

    for name, layer in layers.items():
        parent, _, last = name.rpartition(".")
        setattr(model.get_submodule(parent), last, layer)
    if not layers:
        advice = "use pk.nn.Int8Linear.from_linear for a bare layer" if nn.is_linear(model) else "check `skip`"
        warnings.warn(f"quantize_model converted no layer of this {type(model).__name__}: {advice}", stacklevel=2)
    for pattern in modes:
        if not any(_matches(name, pattern) for name in layers):
            warnings.warn(f"quantize_model's override {pattern!r} matches no converted layer", stacklevel=2)
    return model


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.rpartition(".")[2] == pattern
