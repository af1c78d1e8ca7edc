"""Makes the ops torch ops, and tells when a call can skip torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from portakern import recording, settings
from portakern.ops import checks

_library = torch.library.Library("portakern", "DEF")


def register(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
) -> Any:
    """Defines torch.ops.portakern.<name>. `fake` must give results with the strides of `run`'s."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, recording.of_op(name, run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"portakern::{name}", recording.of_op(name, fake), lib=_library)

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.settings = settings.current().settings
        if save:
            save(ctx, inputs, output)

    def backward(ctx: Any, *gradients: Any) -> Any:
        if differentiate is None:
            raise NotImplementedError(f"the gradient of {name} is not implemented")
        with settings.override(**vars(ctx.settings)):  # this may be another thread, or after the `with` block
            return differentiate(ctx, *gradients)

    torch.library.register_autograd(f"portakern::{name}", backward, setup_context=setup_context, lib=_library)
    return getattr(torch.ops.portakern, name).default


def is_direct(*tensors: Any) -> bool:
    """Whether torch's dispatcher would only pass the call on. It costs about as much as the launch itself."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    for tensor in tensors:
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            return False
        if tensor.is_meta or (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_neg():
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or recording.IS_ON
    )


def _refuse_tangents(tensors: tuple[Any, ...]) -> None:
    """torch would drop them without a word, which makes a derivative of zero."""
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("portakern's ops have no forward-mode derivative: use reverse mode, or pk.reference")


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts factors as torch does for its own products. What it would not cast is left for the checks."""
    lower = autocast_dtype(tensors[0]) if isinstance(tensors[0], torch.Tensor) else None
    return tuple(x.to(lower) if lower and getattr(x, "dtype", None) in checks.FLOATS else x for x in tensors)
