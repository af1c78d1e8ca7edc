"""`Int8Config`, and the quantiser that Transformers runs for it. Importing this registers both."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from portakern.integrations.transformers import NAME, saving, staging
from portakern.nn import Int8GroupedLinear, Int8Linear, checkpoint, conversion, experts, float_layers, selection
from portakern.ops.int8.weight import quantize


@register_quantization_config(NAME)
class Int8Config(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=Int8Config())`. The arguments are `pk.quantize_model`'s."""

    def __init__(
        self, activations: str | None = None, rotate: bool = True, skip: Iterable[str] | None = None,
        overrides: Mapping[str, str | None] | None = None,
    ) -> None:  # fmt: skip
        options = selection.Options.checked(activations, rotate, skip, overrides)
        self.quant_method = NAME
        self.activations, self.rotate, self.overrides = options.activations, options.rotate, options.overrides
        self.skip = None if skip is None else list(options.skip)

    def to_dict(self) -> dict[str, Any]:
        """Overrides become pairs, since their order matters and config.json sorts its keys."""
        return {**super().to_dict(), "overrides": [list(pair) for pair in self.overrides.items()]}

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        given = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(given, *arguments, **options)

    def get(self, key: str, default: Any = None) -> Any:
        """`from_pretrained(config=model.config)` takes this for a dict."""
        return vars(self).get(key, default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int8Config) and self.to_dict() == other.to_dict()


def mark_quantized(model: Any) -> None:
    """Makes a Transformers model whose layers were replaced by quantised ones ready for `save_pretrained`."""
    model.config.quantization_config = Int8Config()
    saving.update(model)


@register_quantizer(NAME)
class Int8Quantizer(HfQuantizer):
    """The checkpoint's tensors say which of its layers are int8. If none is, the config chooses the ones to be."""

    is_trainable = True
    is_compileable = True
    pre_quantized: bool

    def __init__(self, quantization_config: Int8Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        given = quantization_config
        self.options = selection.Options.checked(given.activations, given.rotate, given.skip, given.overrides)
        self._names: list[str] = []  # of the layers and experts that will be int8
        self._roles: dict[str, str] = {}  # of the float weights that are quantised as they load, by key
        self._late: set[str] = set()  # those that load as floats first, to be tied or reparametrised

    def is_serializable(self, *_: Any) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if not isinstance(device_map, dict):
            return
        places = {name: str(place) for name, place in device_map.items()}
        offloading = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name in self._names:
            owner = max((key for key in places if not key or f"{name}.".startswith(f"{key}.")), key=len, default="")
            if places.get(owner) in offloading:
                raise ValueError(
                    f"int8 layers cannot be offloaded, but device_map puts {name} on {places[owner]!r}: give them more "
                    "room with max_memory, or leave the offloaded ones in floats with `skip`"
                )

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, checkpoint_files: Any = None, **_: Any
    ) -> None:
        _refuse_sharding(model)
        if self.pre_quantized and not checkpoint_files:
            raise ValueError("int8 layers are read only from files here: use quantize_model and load_state_dict")
        places = dict(staging.places(model))
        stored = _stored_layers(model, places, checkpoint_files or ())
        self.pre_quantized |= bool(stored)
        if self.pre_quantized:
            self._names = list(dict.fromkeys(places[name] for name in stored))
            for name, entries in stored.items():
                module = model.get_submodule(places[name])
                if name == places[name]:
                    staging.stage(module, entries, _dtype_for(model, name))
                else:
                    staging.stage_experts(module, name.rpartition(".")[2], entries)
            saving.update_ties(model, staging.is_staged)
            _expect_guards(model, {f"{name}.{'weight' if name in stored else experts.GUARDED}" for name in self._names})
        else:
            chosen = selection.select(model, self.options)
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            self._names = list(chosen)
            for name, module in chosen.items():
                roles = {key: role for role, key in selection.weights_of(name, module).items()}
                if tied.intersection(roles) or is_parametrized(module):
                    self._late.add(name)
                else:
                    self._roles |= roles
        self.validate_environment(device_map=device_map)

    def update_weight_conversions(self, transforms: list[Any], *_: Any, **__: Any) -> list[Any]:
        return _sparing_our_keys(transforms) if self.pre_quantized else transforms

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._roles

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _refuse_sharding(model)  # older releases tell only now
        layers = {name: model.get_submodule(name) for name in self._names}
        for name, layer in layers.items():
            staging.finish(model, name, layer)
        conversion.convert(model, {name: layers[name] for name in self._late}, self.options)
        saving.update(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        conversion.dequantize(model)
        saving.update(model)
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving leaves a name in the config
        return model.to(dtype) if dtype not in (None, model.dtype) else model


class _Quantize(loading.ConversionOps):
    """Runs on each float weight as it reaches its device, so that only one is there at a time."""

    def __init__(self, quantizer: Int8Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, tensors: dict[str, Any], model: Any = None, missing_keys: Any = None, **_: Any) -> dict[str, Any]:
        options, others = self.quantizer.options, {}
        for key, given in tensors.items():
            if not self.quantizer.param_needs_quantization(model, key):
                others[key] = given
                continue
            (name, _dot, last), floats = key.rpartition("."), given[0] if isinstance(given, list) else given
            module, role = model.get_submodule(name), self.quantizer._roles[key]
            if floats.shape != (shape := getattr(module, last).shape):
                raise ValueError(
                    f"{key} must have shape {list(shape)}, got {list(floats.shape)}: "
                    "if it is to be made anew, add the layer to `skip`"
                )
            if role:
                weight = quantize(experts.as_matrices(module, floats), rotate=options.rotate)
                entries = Int8GroupedLinear(weight, activations=options.mode(name, key)).state_dict()
                staging.stage_experts(module, experts.CHILDREN[role], entries)
            else:
                weight = quantize(floats.T if float_layers.is_conv1d(module) else floats, rotate=options.rotate)
                staging.stage(module, Int8Linear(weight, activations=options.mode(name)).state_dict(), floats.dtype)
            missing_keys.discard(key)
        return others


def _refuse_sharding(model: Any) -> None:
    if getattr(model.config, "distributed_config", None) is not None or (getattr(model, "_tp_size", None) or 1) > 1:
        raise ValueError("from_pretrained cannot shard int8 layers over processes: spread them with device_map")


def _sparing_our_keys(transforms: list[Any]) -> list[Any]:
    """Transformers' rule for weight norm's old `weight_v` also matches `weight_values`."""
    return [
        loading.WeightRenaming(".weight_v$", each.target_patterns) if each.source_patterns == [".weight_v"] else each
        for each in transforms
    ]


def _transforms(model: Any) -> list[list[Any]]:
    """The renamings and the converters that Transformers will put a checkpoint's keys through."""
    transforms = _sparing_our_keys(get_model_conversion_mapping(model))
    kinds = loading.WeightRenaming, loading.WeightConverter
    return [[each for each in transforms if isinstance(each, kind)] for kind in kinds]


def _stored_layers(model: Any, names: Iterable[str], files: Iterable[str]) -> dict[str, dict[str, torch.Tensor]]:
    """Each int8 layer's entries as meta tensors, under whichever of those names it has in this model."""
    renamings, converters = _transforms(model)
    known = dict.fromkeys((f"{name}.{key}" for name in names for key in checkpoint.KEYS), True)

    stored: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for file in files:
        for key, tensor in load_state_dict(file, map_location="meta").items():
            if key.rpartition(".")[2] not in checkpoint.KEYS:
                continue
            own, _ = loading.rename_source_key(key, [], [], model.base_model_prefix, known)
            renamed, converted = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if converted and own not in known:
                raise ValueError(
                    f"{key} was reshaped while it was saved, which spoils an int8 layer: save the model with "
                    "save_original_format=False"
                )
            if found := own if own in known else renamed if renamed in known else None:
                name, _, last = found.rpartition(".")
                stored[name][last] = tensor
    return stored


def _dtype_for(model: Any, name: str) -> torch.dtype:
    """T5, for one, gives a layer fp32 inputs if its weight says so, because its results overflow fp16."""
    dtype = model.get_submodule(name).weight.dtype
    wide = dtype == torch.float16 and any(re.search(each, name) for each in model._keep_in_fp32_modules or ())
    return torch.float32 if wide else dtype


def _expect_guards(model: Any, keys: set[str]) -> None:
    """Keeps them out of the report of unexpected keys, renamed or not, and with the base model's prefix or not."""
    transforms = _transforms(model)
    keys = keys | {loading.rename_source_key(key, *transforms)[0] for key in keys}
    ends = (re.escape(key.removeprefix(f"{model.base_model_prefix}.")) for key in keys)
    given = model._keys_to_ignore_on_load_unexpected
    patterns = [*(given or ()), *(rf"(^|\.){end}$" for end in ends)]
    model._keys_to_ignore_on_load_unexpected = set(patterns) if isinstance(given, set) else patterns  # by release
