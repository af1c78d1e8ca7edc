"""Float layers: which of them a quantised layer can stand for, and what it takes over from one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from portakern.nn import checkpoint

# Hooks that work out `weight` or `bias` before each call, and the ends of the names that they work it out from.
_REPARAMETRISERS = (BasePruningMethod, WeightNorm, SpectralNorm)
_ORIGINALS = ("", "_orig", "_mask", "_g", "_v", "_u")
_OWN_PARTS = {"parametrizations", *(name + end for name in ("weight", "bias") for end in _ORIGINALS)}

_CALL_HOOKS = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook",
)  # fmt: skip
_STATE_HOOKS = [name for name in vars(torch.nn.Module()) if "state_dict" in name]
_NOT_HANDED_OVER = {*vars(torch.nn.Module()), *_OWN_PARTS, "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


def _transformers_class(module: Any, *names: str) -> Any:
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
    return next((kind for kind in kinds if kind.__name__ in names), None)


def is_conv1d(module: Any) -> bool:
    """Whether it is Transformers' Conv1D, a linear layer whose weight is [K, N]."""
    return _transformers_class(module, "Conv1D") is not None


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def obstacle(linear: Any) -> str | None:
    """What this linear layer would lose if an int8 one took its place."""
    stock = _transformers_class(linear, "Conv1D", "FalconLinear") or torch.nn.Linear  # all three do the same
    forward = linear._old_forward if hasattr(linear, "_hf_hook") else linear.forward  # accelerate wraps it
    if getattr(forward, "__func__", None) is not stock.forward or forward.__self__ is not linear:
        return "a forward of its own"
    if parts := sorted({*linear._parameters, *linear._buffers, *linear._modules} - _OWN_PARTS):
        return f"more than a weight and a bias: {', '.join(parts)}"
    if _reparametrisers(linear) or hasattr(linear, "parametrizations"):
        return None
    if "weight" in vars(linear) and linear._forward_pre_hooks:
        return "a weight that a hook may work out"
    return "state_dict hooks" if any(getattr(linear, name) for name in _STATE_HOOKS) else None


def is_embedding(module: Any) -> bool:
    """Whether it does no more than look rows up, and perhaps scale them as Gemma's and BART's do."""
    if not isinstance(module, torch.nn.Embedding) or module.max_norm is not None:
        return False
    kind = type(module)
    is_scaled = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ScaledWordEmbedding")
    parts = {*module._parameters, *module._buffers, *module._modules} - {"weight", "embed_scale", *checkpoint.KEYS}
    return (is_scaled or kind.forward is torch.nn.Embedding.forward) and not parts


def matrix_of(linear: Any) -> torch.Tensor:
    """Its weight as [N, K], as its next call would see it."""
    with torch.no_grad():
        for hook in _reparametrisers(linear):
            hook(linear, ())
    return linear.weight.T if is_conv1d(linear) else linear.weight


def hand_over(old: Any, new: Any) -> None:
    """Gives `new` the mode, the hooks and the attributes that others have put on `old`."""
    new.train(old.training)
    own = getattr(old, "_own_attributes", ())
    for name, value in vars(old).items():
        if name not in _NOT_HANDED_OVER and name not in own and not hasattr(new, name):
            setattr(new, name, value)

    hooks = {name: getattr(old, name) for name in _CALL_HOOKS}
    if spent := _reparametrisers(old):
        kept = ((key, hook) for key, hook in old._forward_pre_hooks.items() if hook not in spent)
        hooks["_forward_pre_hooks"] = type(old._forward_pre_hooks)(kept)
    if any(hooks.values()):
        vars(new).update(hooks)  # the same tables, so that a hook's handle still removes it
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def _reparametrisers(linear: torch.nn.Module) -> list[Any]:
    return [hook for hook in linear._forward_pre_hooks.values() if isinstance(hook, _REPARAMETRISERS)]
