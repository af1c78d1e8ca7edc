"""Layers on their way to being quantised, while `from_pretrained` loads a model.

They stay what they are, so that the model's own initialisation code still works. A *staged* layer holds the
checkpoint's entries, and its float weight is an unregistered meta tensor. Experts hold theirs in children.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized, remove_parametrizations

from portakern.nn import Int8Embedding, Int8GroupedLinear, Int8Linear, checkpoint, conversion, experts, float_layers


def places(model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    """Each name that a quantised layer could have, with the name of the float module that it would be made from."""
    for name, module in model.named_modules(remove_duplicate=False):
        if float_layers.is_linear(module) or float_layers.is_embedding(module):
            yield name, name
        elif experts.is_float(module):
            yield from ((f"{name}.{child}", name) for child in experts.CHILDREN.values())


def stage(layer: Any, entries: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
    """For a linear layer or an embedding."""
    if is_parametrized(layer, "weight"):
        remove_parametrizations(layer, "weight")
    _unregister(layer, "weight", dtype)
    _hold(layer, entries)


def stage_experts(module: Any, child: str, entries: Mapping[str, torch.Tensor]) -> None:
    """For one of their weights."""
    role = next(role for role, name in experts.CHILDREN.items() if name == child)
    name = experts.float_name(module, role)
    _unregister(module, name, getattr(module, name).dtype)
    module.add_module(child, torch.nn.Module())
    _hold(module.get_submodule(child), entries)


def _unregister(module: torch.nn.Module, name: str, dtype: torch.dtype) -> None:
    shape = getattr(module, name).shape
    delattr(module, name)
    setattr(module, name, torch.empty(shape, dtype=dtype, device="meta"))


def _hold(module: torch.nn.Module, entries: Mapping[str, torch.Tensor]) -> None:
    for key in checkpoint.KEYS:  # as parameters, which Transformers can tie: a tied layer's are stored once
        entry = torch.nn.Parameter(entries.get(key, torch.empty(0, device="meta")), requires_grad=False)
        entry._is_hf_initialized = True  # type: ignore[attr-defined]
        module.register_parameter(key, entry)


def is_staged(module: torch.nn.Module) -> bool:
    return checkpoint.FORMAT in module._parameters


def finish(model: torch.nn.Module, name: str, module: Any) -> None:
    """Makes that module quantised, if it is staged."""
    children = experts.layers_of(module)
    try:
        if is_staged(module):
            conversion.replace(model, name, _layer(module))
        elif children and all(map(is_staged, children.values())):
            experts.check_roles(module, set(children))
            experts.install(module, {role: _grouped(module, role, child) for role, child in children.items()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _layer(staged: Any) -> Int8Linear | Int8Embedding:
    weight, form = _read(staged, staged.weight.T.shape if float_layers.is_conv1d(staged) else staged.weight.shape)
    if float_layers.is_linear(staged):
        return Int8Linear.replacing(staged, weight, activations=form.activations, block=form.block)
    return Int8Embedding.replacing(staged, weight)


def _grouped(module: Any, role: str, staged: torch.nn.Module) -> Int8GroupedLinear:
    weight, form = _read(staged, experts.shape_of(module, role))
    return Int8GroupedLinear(weight, activations=form.activations)


def _read(staged: Any, shape: tuple[int, ...]) -> tuple[Any, checkpoint.Format]:
    loaded = {key: entry for key, entry in staged._parameters.items() if getattr(entry, "_is_hf_initialized", False)}
    return checkpoint.read({key: entry.data for key, entry in loaded.items()}, tuple(shape))
