"""Keeps what a Transformers model says of itself true as its layers become int8 or floats, so that it can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from portakern.nn import checkpoint, experts, selection
from portakern.nn.layer import QuantizedLayer

_INT8_TENSORS = (checkpoint.VALUES, checkpoint.SCALES)


def outermost(module: torch.nn.Module) -> Iterator[Any]:
    """The Transformers models in a module, but for those inside another."""
    if selection.is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from outermost(child)


def has_int8(module: torch.nn.Module) -> bool:
    return any(isinstance(part, QuantizedLayer) for part in module.modules())


def update(model: Any) -> None:
    """For a model whose config has an Int8Config."""
    update_ties(model, lambda layer: isinstance(layer, QuantizedLayer))
    configs = [part.config for part in model.modules() if selection.is_pretrained(part)]
    if has_int8(model):
        # Saving would undo the conversions that loading made, and fuse, permute or transpose the int8 entries.
        model._weight_conversions = []
        for config in configs:
            config._is_quantized = True
        return
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    if not getattr(model, "_weight_conversions", None):
        model._weight_conversions = None
    vars(model.config).pop("quantization_config", None)
    for config in configs:
        vars(config).pop("_is_quantized", None)


def update_ties(model: Any, is_int8: Callable[[torch.nn.Module], bool]) -> None:
    """Two int8 layers are tied by their values and scales. An int8 layer and a float one are not tied."""
    for part in filter(selection.is_pretrained, model.modules()):
        if not getattr(part, "all_tied_weights_keys", None):
            continue
        updated = dict(_ties(part, part.all_tied_weights_keys, is_int8))
        if updated != part.all_tied_weights_keys:
            part.all_tied_weights_keys = updated
            part._tied_weights_keys = dict(updated)


def _ties(model: Any, ties: Mapping[str, str], is_int8: Callable[[torch.nn.Module], bool]) -> Iterator[tuple[str, str]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for target, source in ties.items():
        layers = _layer_of(target), _layer_of(source)
        kinds = [name is not None and name in modules and is_int8(modules[name]) for name in layers]
        if all(kinds):
            yield from ((f"{layers[0]}.{key}", f"{layers[1]}.{key}") for key in _INT8_TENSORS)
        elif not any(kinds) and not target.endswith(_INT8_TENSORS):
            yield target, source


def _layer_of(key: str) -> str | None:
    """The name that the quantised layer for that weight would have."""
    owner, _, last = key.rpartition(".")
    if last in ("weight", *_INT8_TENSORS):
        return owner
    child = experts.CHILDREN.get(last.removesuffix("_proj"))
    return child and f"{owner}.{child}"
