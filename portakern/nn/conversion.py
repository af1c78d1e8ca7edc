"""`pk.quantize_model`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from portakern.nn import float_layers, selection
from portakern.nn.linear import Int8Linear
from portakern.ops.int8.weight import quantize
from portakern.weights import Int8Weight

_Model = TypeVar("_Model", bound=torch.nn.Module)

# Each is told of a model that has been converted. Transformers' integration makes it ready to be saved.
listeners: list[Callable[[torch.nn.Module, selection.Options], None]] = []


def quantize_model(
    model: _Model,
    *,
    activations: str | None = None,
    rotate: bool = True,
    skip: Iterable[str] | None = (selection.HEAD,),
    overrides: Mapping[str, str | None] | None = None,
) -> _Model:
    """Replaces the model's linear layers by pk.nn.Int8Linear, in place, and returns it.

    Args:
        activations: the mode of `pk.int8_linear`.
        skip: layers to leave alone, as globs over their whole names or as last names. "lm_head" stands for the
            output head, whatever its name.
        overrides: {glob: mode}; the first match wins.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    options = selection.Options.checked(activations, rotate, skip, overrides)
    chosen = selection.select(model, options)
    offloaded = [name for name, linear in chosen.items() if any(weight.is_meta for weight in linear.parameters())]
    if offloaded and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError(
            f"{offloaded[0]} is offloaded, so its weight is not here to quantise: load the model without offloading, "
            "or with Int8Config"
        )

    # Only Transformers makes up the weights that a checkpoint lacks, so other models need no guard.
    guarded = any(
        selection.comes_from(module, "transformers") or hasattr(module, "_is_hf_initialized")
        for module in model.modules()
    )
    for layer in convert(model, chosen, options):
        layer.guarded = guarded
    for listener in listeners:
        listener(model, options)
    return model


def convert(model: torch.nn.Module, chosen: Mapping[str, Any], options: selection.Options) -> list[Int8Linear]:
    """Everything is quantised before anything is replaced, so that a failure leaves the model as it was."""
    weights: dict[Any, Int8Weight] = {}
    layers: dict[str, Int8Linear] = {}
    for name, linear in chosen.items():
        matrix = float_layers.matrix_of(linear)
        tie = (id(linear._parameters.get("weight", linear)), matrix.stride())
        try:
            weights[tie] = weights.get(tie) or quantize(matrix, rotate=options.rotate)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        layers[name] = Int8Linear.replacing(linear, weights[tie], activations=options.mode(name))
    for name, layer in layers.items():
        replace(model, name, layer)
    return list(layers.values())


def replace(model: torch.nn.Module, name: str, layer: torch.nn.Module) -> None:
    parent, _, last = name.rpartition(".")
    setattr(model.get_submodule(parent), last, layer)
