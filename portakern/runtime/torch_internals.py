"""Every use of torch's private interfaces. Most save microseconds that the public way would add to a call.

None is looked up on import, so a release of torch that moves one breaks only what needs it.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad


def has_modes(or_autocast: bool = True) -> bool:
    """Whether a mode, a transform or a tracer must see each op, which then has to go through the dispatcher."""
    return (
        _C._len_torch_dispatch_stack() > 0
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or (or_autocast and _C._is_any_autocast_enabled())
    )


def has_dual_tensors() -> bool:
    return forward_ad._current_level >= 0


def applying(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, without its search for transforms that the caller has ruled out."""
    return super(torch.autograd.Function, function).apply


def argument_types(op: Any) -> dict[str, str]:
    """Of a torch op, by name and in order: "Tensor", "Optional[Tensor]", "int"."""
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def device_getter() -> Callable[[], int]:
    """What tells the current GPU's index."""
    return torch._C._cuda_getDevice


def stream_getter() -> Callable[[int], int]:
    """What tells the handle of a GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream


def gpu_allocator(where: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Inductor's way to allocate takes a third of torch.empty's time. The device must be the current one."""
    quickly = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    fills_new_memory, sizes = torch._C._get_deterministic_algorithms, tuple(shape)  # it refuses a torch.Size
    strides = tuple(itertools.accumulate((size or 1 for size in sizes[::-1]), operator.mul, initial=1))[-2::-1]
    slowly = functools.partial(torch.empty, sizes, dtype=dtype, device=where)

    def allocate() -> torch.Tensor:
        return slowly() if fills_new_memory() else quickly(sizes, strides, dtype)

    return allocate


def set_deterministic(enabled: bool, warn_only: bool) -> None:
    """The public switch imports the whole compiler."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def without_subclass_functions() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def trees() -> Any:
    """torch's functions over nested tuples, lists and dicts."""
    return importlib.import_module("torch.utils._pytree")


def waited_for(x: torch.Tensor) -> torch.Tensor:
    """A collective's result is a wrapper until then."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def spin(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)


def mark_static_address(x: torch.Tensor) -> None:
    """Tells torch.compile's CUDA graphs that they may write to it where it lies."""
    importlib.import_module("torch._dynamo").mark_static_address(x)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Without waiting for a GPU, which then fails as it does for an index out of range."""
    torch._assert_async(condition, message)
