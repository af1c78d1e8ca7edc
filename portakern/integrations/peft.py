"""PEFT's adapters on int8 layers: `register()`, then use PEFT as usual.

PEFT has no registry for other libraries' layers, so `register()` wraps a few of its methods. Each wrapper does nothing
to a model or a layer that is not int8.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from portakern.integrations import peft_experts
from portakern.integrations.transformers import is_ours, saving
from portakern.nn import Int8Embedding, Int8Linear, conversion, selection
from portakern.nn.layer import QuantizedLayer

_OLDEST = (0, 19)
_Layer = Int8Linear | Int8Embedding


def register() -> None:
    """Lets PEFT put adapters on int8 layers, and merge them into float ones. It may be called more than once."""
    try:
        import peft
        from peft.tuners.ln_tuning.layer import LNTuningLayer
        from peft.tuners.lora import ParamWrapper
        from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
        from peft.utils.other import ModulesToSaveWrapper
    except ImportError as error:
        raise ImportError("this needs PEFT: install portakern with its `peft` extra") from error
    if tuple(map(int, peft.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(f"PEFT {peft.__version__} is too old: install portakern with its `peft` extra")

    _wrap(BaseTuner, "_pre_injection_hook", _inject)
    _wrap(BaseTuner, "inject_adapter", _inject)
    _wrap(BaseTuner, "_unload_and_optionally_merge", _unload)
    _wrap(ModulesToSaveWrapper, "update", _copy_to_train)
    _wrap(LNTuningLayer, "update_layer", _copy_to_train)
    _wrap(ParamWrapper, "get_param", peft_experts.get_param)
    _wrap(ParamWrapper, "_activate_lora", peft_experts.activate)
    _wrap(ParamWrapper, "merge", peft_experts.merge)  # before the next two, which leave a wrapped method alone
    _wrap(ParamWrapper, "unmerge", peft_experts.unmerge)
    _wrap(BaseTunerLayer, "merge", _merge)
    _wrap(BaseTunerLayer, "unmerge", _unmerge)


def _wrap(kind: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a method in a class and in each subclass that has its own."""
    method = vars(kind).get(name)
    if method is not None and not hasattr(method, "_portakern"):

        @functools.wraps(method)
        def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(type(self), name) is not wrapped:  # a call through super(), inside a wrapper
                return method(self, *arguments, **options)
            return wrapper(method, self, *arguments, **options)

        wrapped._portakern = True  # type: ignore[attr-defined]
        setattr(kind, name, wrapped)
    for subclass in kind.__subclasses__():
        _wrap(subclass, name, wrapper)


def _int8_layers(model: torch.nn.Module) -> Iterator[tuple[str, _Layer]]:
    return ((name, part) for name, part in list(model.named_modules()) if isinstance(part, _Layer))


@functools.cache
def _disguise(kind: type, transposed: bool) -> type:
    from transformers.pytorch_utils import Conv1D

    floats = torch.nn.Embedding if issubclass(kind, Int8Embedding) else Conv1D if transposed else torch.nn.Linear
    return type(kind.__name__, (kind, floats), {"_undisguised": kind})


def _own_class(layer: _Layer) -> Any:
    return getattr(layer, "_undisguised", type(layer))


def _inject(inject: Any, tuner: Any, model: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    """PEFT picks targets and adapters by class, so for this call each int8 layer is also the class that it replaced."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if selection.is_pretrained(model) and dtypes == {torch.float32}:  # prepare_model_for_kbit_training misses ours
        for part in model.modules():
            if isinstance(part, QuantizedLayer):
                part.float()
    for _, layer in _int8_layers(model):
        layer.__class__ = _disguise(_own_class(layer), layer.transposed)
    try:
        with peft_experts.stand_ins(model):
            return inject(tuner, model, *arguments, **options)
    finally:
        for _, layer in _int8_layers(model):
            layer.__class__ = _own_class(layer)


def _copy_to_train(update: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """Copies such as those of `modules_to_save` are trained whole, so they must be floats."""
    result = update(wrapper, *arguments, **options)
    copies = getattr(wrapper, wrapper.adapter_layer_names[0])
    before = set(copies.parameters())
    conversion.dequantize(copies)
    for name, weight in copies.named_parameters():
        if weight not in before:
            weight.requires_grad_(name.partition(".")[0] in wrapper.active_adapters)
    return result


def _merge(merge: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    """Adds the adapters to the dequantised weight in fp32, and rounds once: a small one is under a step of bf16."""
    if not hasattr(layer, "_int8_base") and not isinstance(getattr(layer, "base_layer", None), _Layer):
        return merge(layer, *arguments, **options)
    if layer.merged and not hasattr(layer, "_int8_base"):  # it was quantised with those in it
        earlier, baked = [], list(layer.merged_adapters)
    else:
        earlier, baked = list(layer.merged_adapters), []
        _restore(layer)
    base = layer.base_layer
    layer.base_layer = conversion.to_floats(base, torch.float32)
    layer.base_layer.weight.requires_grad_(False)
    vars(layer)["_int8_base"] = base  # not as a child, so that it is neither saved nor counted
    try:
        if earlier:
            merge(layer, adapter_names=earlier)
        return merge(layer, *arguments, **options)
    finally:
        layer.base_layer.to(base.weight.dtype)
        if layer.merged_adapters == baked:
            layer.base_layer = vars(layer).pop("_int8_base")
        elif baked:
            del layer._int8_base


def _unmerge(unmerge: Any, layer: Any, *arguments: Any, **options: Any) -> Any:
    return _restore(layer) if hasattr(layer, "_int8_base") else unmerge(layer, *arguments, **options)


def _restore(layer: Any) -> None:
    """Puts back the int8 layer that a merge set aside, which undoes the merge exactly."""
    if (base := vars(layer).pop("_int8_base", None)) is not None:
        merged = layer.base_layer
        layer.base_layer = base.to(merged.weight.device, merged.weight.dtype).train(merged.training)
        layer.merged_adapters.clear()


def _unload(unload: Any, tuner: Any, *arguments: Any, **options: Any) -> Any:
    unloaded = unload(tuner, *arguments, **options)
    peft_experts.forget_merges(unloaded)
    for model in filter(is_ours, saving.outermost(unloaded)):
        saving.update(model)
    return unloaded
