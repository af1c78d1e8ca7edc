"""`pk.quantize_model`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from portakern.nn import experts, float_layers, selection
from portakern.nn.embedding import Int8Embedding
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
    """Makes the model's linear layers and its experts int8, in place, and returns it.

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

    def quantized(key: str, owner: Any, matrix: torch.Tensor) -> Int8Weight:
        tie = (id(owner._parameters.get(key.rpartition(".")[2], owner)), matrix.stride())
        try:
            weights[tie] = weights.get(tie) or quantize(matrix, rotate=options.rotate)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{key.removesuffix('.weight')}: {error}") from None
        return weights[tie]

    layers: dict[str, Int8Linear] = {}
    mixtures: dict[torch.nn.Module, dict[str, experts.Int8GroupedLinear]] = defaultdict(dict)
    for name, module in chosen.items():
        for role, key in selection.weights_of(name, module).items():
            if role:
                weight = quantized(key, module, experts.as_matrices(module, model.get_parameter(key)))
                mixtures[module][role] = experts.Int8GroupedLinear(weight, activations=options.mode(name, key))
            else:
                weight = quantized(key, module, float_layers.matrix_of(module))
                layers[name] = Int8Linear.replacing(module, weight, activations=options.mode(name))
    for name, layer in layers.items():
        replace(model, name, layer)
    for module, by_role in mixtures.items():
        experts.install(module, by_role)
    return list(layers.values())


def to_floats(layer: Int8Linear | Int8Embedding, dtype: torch.dtype | None = None) -> Any:
    return layer.to_embedding(dtype) if isinstance(layer, Int8Embedding) else layer.to_linear(dtype)


def dequantize(model: torch.nn.Module) -> None:
    """Makes every quantised layer inside it a float one."""
    for module in filter(experts.is_quantized, list(model.modules())):
        experts.restore(module)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, Int8Linear | Int8Embedding):
            replace(model, name, to_floats(layer))


def replace(model: torch.nn.Module, name: str, layer: torch.nn.Module) -> None:
    parent, _, last = name.rpartition(".")
    setattr(model.get_submodule(parent), last, layer)
