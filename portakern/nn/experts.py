"""A mixture's experts on quantised weights.

A Transformers experts module keeps its class, its gating, its biases and its hooks. Its float weights give way to
children that are `Int8GroupedLinear`, and Transformers' experts interface sends its calls to `forward` here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from portakern.nn import checkpoint
from portakern.nn.layer import QuantizedLayer
from portakern.ops import checks
from portakern.ops.int8 import grouped
from portakern.ops.int8.linear import tensors_of
from portakern.weights import Int8Weight, PackedWeight

_Weight = Int8Weight | PackedWeight

_INTERFACE = "transformers.integrations.moe"
_IMPLEMENTATION = "portakern_int8"
GUARDED = "down_proj"  # the float weight under whose key a state dict has checkpoint.guard()
# The children's names are not the float weights', which Transformers' converters and PEFT's targets would match.
CHILDREN = {role: f"int8_{role}" for role in ("gate_up", "gate", "up", "down")}


class Int8GroupedLinear(QuantizedLayer):
    """Experts' frozen int8 or packed weights [E, N, K]. It is called as `pk.grouped_linear`, less the weight."""

    guarded = False
    _dimensions = ("E", "N", "K")

    def __init__(self, weight: _Weight, *, activations: str | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(weight, dtype, activations)
        self.num_experts = weight.shape[0]

    def forward(self, x: torch.Tensor, offsets: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        values, scales, rotated = self._operands()
        form = self.in_features, self.weight_block or 0, rotated, self.kind, self.is_wide
        return grouped.op.call(x, bias, offsets, values, scales, self.activations, *form)

    def extra_repr(self) -> str:
        sizes = f"num_experts={self.num_experts}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, activations={self.activations!r}, {super().extra_repr()}"


def set_expert_weights(
    experts: Any, *, down: _Weight, gate_up: _Weight | None = None, gate: _Weight | None = None,
    up: _Weight | None = None, activations: str | None = None,
) -> None:  # fmt: skip
    """Puts quantised weights in the place of a Transformers experts module's float ones, which may be on `meta`.

    Each is [E, N, K], also where the module keeps its floats transposed. Its biases stay as they are.

    Args:
        gate_up: with its rows in the module's order.
        gate, up: in place of `gate_up`, and of any two types. Experts that have no gate take only `up`.
    """
    if not is_float(experts):
        raise TypeError(f"experts must have float weights and Transformers' experts interface, got {type(experts)}")
    given = {"gate_up": gate_up, "gate": gate, "up": up, "down": down}
    weights = {role: weight for role, weight in given.items() if weight is not None}
    check_roles(experts, set(weights))
    for role, weight in weights.items():
        tensors_of(weight)
        if weight.shape != (shape := shape_of(experts, role)):
            raise ValueError(f"{role} must have shape {list(shape)}, got {list(weight.shape)}")
    if gate is not None and up is not None and gate.form[:4] == up.form[:4]:  # one product is quicker than two
        weights = {"gate_up": _fused(experts, gate, up), "down": down}
    install(experts, {role: Int8GroupedLinear(weight, activations=activations) for role, weight in weights.items()})


def _fused(experts: Any, gate: Any, up: Any) -> _Weight:
    values, scales = _join(experts, gate.values, up.values), _join(experts, gate.scales, up.scales)
    return replace(gate if gate.form[4] else up, values=values, scales=scales)  # it is wide if either is


def _join(experts: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Along the second dimension, in the module's order."""
    return torch.stack((gate, up), 1 if experts.is_concatenated else 2).flatten(1, 2)


def halves(experts: Any, joined: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The gate's part of the last dimension, and up's."""
    return joined.chunk(2, -1) if experts.is_concatenated else (joined[..., ::2], joined[..., 1::2])


def has_interface(module: Any) -> bool:
    """Whether its class's `forward` is the one that Transformers' `use_experts_implementation` gives."""
    return getattr(getattr(type(module), "forward", None), "__globals__", {}).get("__name__") == _INTERFACE


def is_float(module: Any) -> bool:
    """Whether it is a module of float experts that does just what Transformers' experts interface says."""
    if not has_interface(module):
        return False
    call = module._old_forward if hasattr(module, "_hf_hook") else module.forward  # accelerate wraps it
    weights = [module._parameters.get(name) for name in float_names(module).values()]
    return getattr(call, "__func__", None) is type(module).forward and all(
        type(weight) is torch.nn.Parameter and weight.dim() == 3 and weight.dtype in checks.FLOATS for weight in weights
    )


def is_quantized(module: torch.nn.Module) -> bool:
    return isinstance(module._modules.get(CHILDREN["down"]), Int8GroupedLinear)


def float_names(experts: Any) -> dict[str, str]:
    """Of its float weights, by role."""
    return {role: float_name(experts, role) for role in ("gate_up" if experts.has_gate else "up", "down")}


def float_name(experts: Any, role: str) -> str:
    """Of the float weight that has the rows of that role."""
    if role == "down":
        return "down_proj"
    return "gate_up_proj" if experts.has_gate else "up_proj"


def as_matrices(experts: Any, floats: torch.Tensor) -> torch.Tensor:
    """One of its float weights as [E, N, K], or the way back."""
    return floats.mT if experts.is_transposed else floats


def shape_of(experts: Any, role: str) -> tuple[int, ...]:
    """[E, N, K], while it has its float weights."""
    is_half = experts.has_gate and role in ("gate", "up")
    E, N, K = as_matrices(experts, getattr(experts, float_name(experts, role))).shape
    return E, N // 2 if is_half else N, K


def check_roles(experts: Any, roles: set[str]) -> None:
    if roles != set(float_names(experts)) and not (experts.has_gate and roles == {"gate", "up", "down"}):
        wanted = "gate_up or both gate and up" if experts.has_gate else "up"
        raise ValueError(f"these experts need down, with {wanted}; got {', '.join(sorted(roles))}")


def install(experts: Any, layers: Mapping[str, Int8GroupedLinear]) -> None:
    """Takes out the float weights, and puts in those layers by role."""
    dtype = experts.down_proj.dtype
    for name in float_names(experts).values():
        delattr(experts, name)
    for role, layer in layers.items():
        layer._like = layer._like.to(dtype)
        setattr(experts, CHILDREN[role], layer.train(experts.training))
    experts.config = _Config(experts.config)
    experts.register_state_dict_post_hook(_add_guard)
    experts.register_load_state_dict_pre_hook(_drop_guard)


def layers_of(experts: Any) -> dict[str, Any]:
    """By role."""
    return {role: experts._modules[name] for role, name in CHILDREN.items() if name in experts._modules}


def dequantized(
    experts: Any, layers: Mapping[str, Int8GroupedLinear], name: str, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The float weight of that name, laid out as the module keeps it."""
    parts = [layer.dequantized(dtype) for role, layer in layers.items() if float_name(experts, role) == name]
    return as_matrices(experts, parts[0] if len(parts) == 1 else _join(experts, *parts)).contiguous()


def restore(experts: Any) -> None:
    """Makes it a float module again, with the dequantised weights."""
    layers = layers_of(experts)
    floats = {name: dequantized(experts, layers, name) for name in float_names(experts).values()}
    for role in layers:
        delattr(experts, CHILDREN[role])
    for name, weight in floats.items():
        setattr(experts, name, torch.nn.Parameter(weight))
    experts.config = experts.config.of_model
    for hooks in (experts._state_dict_hooks, experts._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in (_add_guard, _drop_guard)]:
            del hooks[key]


def _add_guard(experts: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + GUARDED] = checkpoint.guard()


def _drop_guard(experts: Any, state: dict[str, Any], prefix: str, *reports: Any) -> None:
    if not checkpoint.is_guard(state.pop(prefix + GUARDED, checkpoint.guard())):
        reports[-1].append(
            f"{prefix}{GUARDED}: these experts are int8: load float weights first, and quantise the model afterwards"
        )


class _Config:
    """The model's config but for the experts' implementation, since the model's other experts may be floats."""

    _experts_implementation = _IMPLEMENTATION

    def __init__(self, of_model: Any) -> None:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_IMPLEMENTATION, forward)
        self.of_model = of_model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as the config's own way of being copied
            raise AttributeError(name)
        return getattr(self.of_model, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Config, (self.of_model,)  # so that a process that unpickles the model registers `forward`


def forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Every shape is known beforehand, so nothing waits for the device. An index that names no expert adds nothing."""
    (tokens, width), top_k, down = hidden_states.shape, top_k_index.shape[-1], experts.int8_down
    ids, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(down.num_experts + 1, dtype=ids.dtype, device=ids.device))
    # Indexing, unlike index_select, has a gradient that is summed in a fixed order on a GPU.
    rows = hidden_states.expand(top_k, width) if tokens == 1 else hidden_states[order // top_k]

    rows = down(_activations(experts, rows, offsets), offsets, experts.down_proj_bias if experts.has_bias else None)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids.clamp(0, down.num_experts - 1))

    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, rows.shape[1])
    return (by_token * top_k_weights.reshape(tokens, top_k, 1)).sum(1).to(hidden_states.dtype)


def _activations(experts: Any, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    if not experts.has_gate:
        return experts.act_fn(experts.int8_up(rows, offsets, experts.up_proj_bias if experts.has_bias else None))
    bias = experts.gate_up_proj_bias if experts.has_bias else None
    if CHILDREN["gate_up"] in experts._modules:
        return experts._apply_gate(experts.int8_gate_up(rows, offsets, bias))
    gate_bias, up_bias = (None, None) if bias is None else halves(experts, bias)
    gate, up = experts.int8_gate(rows, offsets, gate_bias), experts.int8_up(rows, offsets, up_bias)
    return experts._apply_gate(_join(experts, gate, up))
