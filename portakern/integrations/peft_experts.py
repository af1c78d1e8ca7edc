"""LoRA on quantised experts: wrappers for the methods of PEFT's `ParamWrapper`, which adapts one of their weights.

PEFT adds an adapter to the float weight before each call. Here the weight stays quantised, and the adapter's own
product is added to the result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from portakern.nn import experts

_SET_ASIDE = "_int8_set_aside"  # on merged experts: their quantised layers, and the names of the merged weights


def _stand_in(module: Any, name: str) -> torch.nn.Parameter:
    """With that float weight's shape, dtype and device, and one element."""
    layers = _layers_for(module, name)
    like, (E, _, K) = layers[0][1]._like, layers[0][1]._shape
    matrices = like.new_zeros(()).expand(E, sum(layer.out_features for _, layer in layers), K)
    return torch.nn.Parameter(experts.as_matrices(module, matrices), requires_grad=False)


def _layers_for(module: Any, name: str) -> list[tuple[str, experts.Int8GroupedLinear]]:
    return [each for each in experts.layers_of(module).items() if experts.float_name(module, each[0]) == name]


def _is_ours(wrapper: Any) -> bool:
    module = wrapper.get_base_layer()
    is_quantized = experts.is_quantized(module) or hasattr(module, _SET_ASIDE)
    return is_quantized and wrapper.parameter_name in experts.float_names(module).values()


@contextlib.contextmanager
def stand_ins(model: torch.nn.Module) -> Iterator[None]:
    """PEFT finds its targets among the parameters, so for a while quantised experts have some."""
    modules = filter(experts.is_quantized, model.modules())
    places = [(module, name) for module in modules for name in experts.float_names(module).values()]
    for module, name in places:
        module.register_parameter(name, _stand_in(module, name))
    try:
        yield
    finally:
        for module, name in places:
            module._parameters.pop(name, None)


def get_param(method: Any, wrapper: Any) -> Any:
    module = wrapper.get_base_layer()
    is_absent = experts.is_quantized(module) and _is_ours(wrapper)
    return _stand_in(module, wrapper.parameter_name) if is_absent else method(wrapper)


@contextlib.contextmanager
def activate(method: Any, wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    module = wrapper.get_base_layer()
    with contextlib.ExitStack() as stack:
        if experts.is_quantized(module) and _is_ours(wrapper):
            for adapter in (name for name in active_adapters if name in wrapper.lora_A):
                for role, layer in _layers_for(module, wrapper.parameter_name):
                    hook = functools.partial(_add_product, *_factors(wrapper, adapter, role), wrapper.scaling[adapter])
                    stack.enter_context(layer.register_forward_hook(hook))
        else:
            stack.enter_context(method(wrapper, active_adapters))
        yield


def _factors(wrapper: Any, adapter: str, role: str) -> tuple[torch.Tensor, torch.Tensor]:
    """[E, rank, K] and [E, rank, N], for the layer of that role."""
    module, E = wrapper.get_base_layer(), wrapper.num_experts
    first = wrapper.lora_A[adapter].weight.unflatten(0, (E, -1))
    second = wrapper.lora_B[adapter].weight.unflatten(1, (-1, E)).permute(2, 1, 0)
    if wrapper._did_swap_in_out_features == module.is_transposed:  # in some releases lora_A is on the output's side
        first, second = second, first
    if module.has_gate and role in ("gate", "up"):
        second = experts.halves(module, second)[role == "up"]
    return first, second


def _add_product(
    first: torch.Tensor, second: torch.Tensor, scaling: float, layer: Any, inputs: tuple[Any, ...], out: torch.Tensor
) -> torch.Tensor:
    """Each row meets every expert's thin factor and keeps its own expert's part, so no size is read from the device."""
    x, offsets = inputs[:2]
    rows = torch.arange(len(x), device=x.device)[:, None]
    is_own = (offsets[:-1] <= rows) & (rows < offsets[1:])
    thin = (x.to(first.dtype) @ first.flatten(0, 1).T).unflatten(1, first.shape[:2]).where(is_own[..., None], 0)
    return (out + thin.flatten(1) @ second.flatten(0, 1) * scaling).to(out.dtype)


def merge(method: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """The experts become floats. The adapters are added in fp32, and the sum is rounded once."""
    if not _is_ours(wrapper):
        return method(wrapper, *arguments, **options)
    module, name, earlier = wrapper.get_base_layer(), wrapper.parameter_name, list(wrapper.merged_adapters)
    if experts.is_quantized(module):
        setattr(module, _SET_ASIDE, (experts.layers_of(module), set()))  # in a tuple, so neither saved nor counted
        experts.restore(module)
        for each in experts.float_names(module).values():
            getattr(module, each).requires_grad_(False)
    (layers, merged), weight = getattr(module, _SET_ASIDE), getattr(module, name)
    dtype = weight.dtype
    weight.data = experts.dequantized(module, layers, name, torch.float32).to(weight.device)
    wrapper.merged_adapters.clear()
    merged.add(name)
    try:
        if earlier:
            method(wrapper, adapter_names=earlier)
        return method(wrapper, *arguments, **options)
    finally:
        weight.data = weight.data.to(dtype)
        if not wrapper.merged:
            unmerge(None, wrapper)


def unmerge(method: Any, wrapper: Any) -> None:
    """Once neither weight has an adapter in it, the quantised layers come back, which undoes the merge exactly."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    layers, merged = getattr(module, _SET_ASIDE, ({}, set()))
    if name not in merged:
        return method(wrapper)
    weight = getattr(module, name)
    wrapper.merged_adapters.clear()
    merged.remove(name)
    if merged:
        weight.data = experts.dequantized(module, layers, name, weight.dtype).to(weight.device)
    else:
        delattr(module, _SET_ASIDE)
        experts.install(module, {role: layer.to(weight.device) for role, layer in layers.items()})


def forget_merges(model: torch.nn.Module) -> None:
    """Frees what could have undone them, once the adapters are gone."""
    for module in model.modules():
        vars(module).pop(_SET_ASIDE, None)
