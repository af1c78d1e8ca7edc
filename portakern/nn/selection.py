"""Which of a model's layers become int8, and in which mode. It imports neither Transformers nor PEFT."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from portakern.nn import experts, float_layers
from portakern.nn.layer import QuantizedLayer
from portakern.ops.int8.linear import check_mode

HEAD = "lm_head"  # in `skip`, it stands for the output head whatever its name
_WRAPPED = ("base_layer", "original_module")  # where PEFT keeps a layer that it has wrapped
_UNDER_PEFT = (*_WRAPPED, "base_model", "model", "lora_model")  # its modules' other children are adapters
_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_ROUTER = re.compile(r"(\w+_)?(gate|router)")  # the name of a module beside experts
_MOST_UNSUPPORTED = 0.25  # of a model's bytes, before a warning


@dataclass(frozen=True)
class Options:
    activations: str | None
    rotate: bool
    skip: tuple[str, ...]
    overrides: dict[str, str | None]

    @classmethod
    def checked(
        cls, activations: str | None, rotate: bool, skip: Iterable[str] | None, overrides: Mapping[str, Any] | None
    ) -> Options:
        patterns = (HEAD,) if skip is None else (skip,) if isinstance(skip, str) else tuple(skip)
        modes = dict(overrides or {})
        for pattern in (*patterns, *modes):
            if not isinstance(pattern, str):
                raise TypeError(f"skip and overrides must name layers by strings, got {type(pattern).__name__}")
        for mode in (activations, *modes.values()):
            check_mode(mode)
        return cls(activations, bool(rotate), patterns, modes)

    def mode(self, *names: str) -> str | None:
        """For a layer that goes by those names."""
        matching = (mode for each, mode in self.overrides.items() if any(_matches(name, each) for name in names))
        return next(matching, self.activations)


def comes_from(module: Any, package: str) -> bool:
    return any(kind.__module__.startswith(f"{package}.") for kind in type(module).__mro__)


def is_pretrained(module: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def select(model: torch.nn.Module, options: Options) -> dict[str, Any]:
    """The float layers and experts to convert, by name. Warns if that leaves out much more than the options ask."""
    spared = {part for module in _spared(model, options) for part in module.modules()}
    embedded = {weight for part in model.modules() if isinstance(part, _EMBEDDINGS) for weight in part.parameters()}
    layers: dict[str, Any] = {}
    unsupported: dict[torch.Tensor, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module in spared or any(_matches(name, pattern) for pattern in options.skip):
            continue
        if HEAD in options.skip and module._parameters.get("weight") in embedded:
            continue
        is_plain_linear = name and float_layers.is_linear(module) and not float_layers.obstacle(module)
        if is_plain_linear or _are_convertible_experts(name, module, options):
            layers[name] = module
            continue
        for key, weight in module.named_parameters(name, recurse=False):
            if weight.dim() > 1 and weight not in embedded and not any(_matches(key, each) for each in options.skip):
                unsupported[weight] = key
    for weight in (weight for layer in layers.values() for weight in layer.parameters()):
        unsupported.pop(weight, None)

    for message in _warnings(model, options, layers, unsupported):
        warnings.warn(message, stacklevel=3)
    return layers


def weights_of(name: str, module: Any) -> dict[str, str]:
    """The keys of a chosen module's float weights, by their role among experts; a linear layer's has none."""
    names = {"": "weight"} if float_layers.is_linear(module) else experts.float_names(module)
    return {role: f"{name}.{last}".removeprefix(".") for role, last in names.items()}


def _are_convertible_experts(name: str, module: Any, options: Options) -> bool:
    if not experts.is_float(module) or name.endswith(_WRAPPED):  # unless we are registered, PEFT needs floats
        return False
    return not any(_matches(key, each) for key in weights_of(name, module).values() for each in options.skip)


def _matches(name: str, pattern: str) -> bool:
    unwrapped = ".".join(part for part in name.split(".") if part not in _WRAPPED)
    return any(fnmatchcase(each, pattern) or each.rpartition(".")[2] == pattern for each in (name, unwrapped))


def _spared(model: torch.nn.Module, options: Options) -> Iterator[torch.nn.Module]:
    """The parts that stay in floats by design."""
    for module in model.modules():
        if comes_from(module, "peft"):
            yield from (child for name, child in module.named_children() if name not in _UNDER_PEFT)
        if HEAD in options.skip:
            yield from _heads(module)
        if is_pretrained(module):
            yield from _needed_as_they_are(module)
        if any(map(_holds_experts, module.children())):  # a router's rounding would change which experts are chosen
            yield from (child for name, child in module.named_children() if _ROUTER.fullmatch(name))


def _holds_experts(module: Any) -> bool:
    return experts.has_interface(module.get_base_layer() if hasattr(type(module), "get_base_layer") else module)


def _heads(model: Any) -> list[torch.nn.Module]:
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None
    if isinstance(head, torch.nn.Module):
        return [head]
    if not is_pretrained(model) or model.base_model is model:
        return []
    # A classifier or another task's head is what the class adds to its base model.
    added = (child for child in model.children() if child is not model.base_model)
    return [child for child in added if not any(map(is_pretrained, child.modules()))]


def _needed_as_they_are(model: Any) -> Iterator[torch.nn.Module]:
    """What a Transformers model wants in fp32 always, and the routers whose logits it finds by their class."""
    patterns = [pattern.replace("*", ".*") for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    for recorders in (getattr(model, "_can_record_outputs", None) or {}).values():
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            if getattr(recorder, "target_class", None) is torch.nn.Linear and recorder.layer_name:
                patterns.append(recorder.layer_name)
    for name, module in model.named_modules():
        if float_layers.is_linear(module) or experts.is_float(module):
            keys = weights_of(name, module).values()
            if any(re.search(pattern, key) for pattern in patterns for key in keys):
                yield module


def _warnings(
    model: torch.nn.Module, options: Options, layers: Mapping[str, Any], unsupported: Mapping[torch.Tensor, str]
) -> Iterator[str]:
    kind = type(model).__name__
    if not layers:
        bare = float_layers.is_linear(model)
        advice = "use pk.nn.Int8Linear.from_linear for a bare layer" if bare else "check `skip`"
        yield f"portakern converted no layer of this {kind}: {advice}"
        if bare:
            return
    of_experts = [
        key for name in layers if experts.is_float(layers[name]) for key in weights_of(name, layers[name]).values()
    ]
    for pattern in options.overrides:
        if not any(_matches(name, pattern) for name in (*layers, *of_experts)):
            yield f"the override {pattern!r} matches no converted layer"

    sizes: Counter[str] = Counter()
    for weight, name in unsupported.items():
        sizes[re.sub(r"\b\d+\b", "*", name)] += weight.nbytes
    total = sum(weight.nbytes for weight in model.parameters())
    total += sum(layer.int8_weight.nbytes for layer in model.modules() if isinstance(layer, QuantizedLayer))
    if sizes.total() > _MOST_UNSUPPORTED * total:
        names = [name for name, _ in sizes.most_common()]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        yield (
            f"{sizes.total() / total:.0%} of this {kind}'s bytes stay in floats, since only plain linear layers "
            f"and experts with Transformers' interface become int8: {listed}"
        )
