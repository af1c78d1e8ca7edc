"""The inverse of unit triangular chunks, as linear attention's delta rule needs it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from portakern import arrays, dispatch
from portakern.kernel import Kernel
from portakern.ops import checks, templates
from portakern.ops.op import Op, Plan
from portakern.ops.sizes import ceil_div, power_of_two_from
from portakern.targets import Target

_LARGEST_CHUNK = 128  # also the rows that one block takes


def chunked_inverse(
    a: Any, *, layout: str = "contiguous", upper: bool = False, cu_seqlens: Any = None, out_dtype: Any = None
) -> Any:
    """(I + A)⁻¹ for each C x C chunk, where A is the chunk's strictly lower or upper triangle. The rest is ignored.

    Args:
        a: [..., C, C] if `layout` is "contiguous". [B, T, H, C] if it is "bsnd": row t of a sequence is then
            row t mod C of its chunk, and a short last chunk is inverted at its own size. C is at most 128.
        cu_seqlens: [n + 1] offsets of the sequences in a "bsnd" batch of one. Rows outside them are zero.
        out_dtype: the input's by default.
    """
    if checks.has_arrays(a, cu_seqlens):
        return arrays.call_with_tensors(chunked_inverse, **locals())
    _check_options(layout, upper, out_dtype)
    checks.dense("a", a)
    return _op.call(a, cu_seqlens, layout, bool(upper), out_dtype or a.dtype)


def kernel(target: Target, dtypes: Sequence[torch.dtype], chunk: int, **options: Hashable) -> Kernel:
    """For the dtypes of A and X, the inverse. For those of X, its gradient and A's, the backward pass."""
    config = {"chunk": chunk, "upper": False, "packed": False, "offset": torch.int32} | options
    config["resident"] = _resident(target, chunk, backward=len(dtypes) == 3)
    if len(dtypes) == 2:
        return templates.kernel("inverse/forward", input=dtypes[0], output=dtypes[1], **config)
    types = dict(zip(("input", "upstream", "output"), dtypes, strict=True))
    return templates.kernel("inverse/backward", **types, **config)


def _resident(target: Target, chunk: int, backward: bool) -> int:
    """A block loads, solves and stores in turn, so as many run at once as leave each lane the registers it needs."""
    if target.bulky_operands:
        return 1
    if backward:
        return 2 if chunk == 128 else 4
    return {16: 7, 32: 8 if target.asynchronous_products else 7, 64: 6, 128: 4}[chunk]


def default_kernels(target: Target) -> dict[str, Kernel]:
    kernels = {f"fp32 C={chunk}": kernel(target, [torch.float32] * 2, chunk) for chunk in (32, 64, 128)}
    return kernels | {"fp32 C=64 backward": kernel(target, [torch.float32] * 3, 64)}


def _check_options(layout: str, upper: bool, out_dtype: Any) -> None:
    if layout not in ("contiguous", "bsnd"):
        raise ValueError(f"layout must be 'contiguous' or 'bsnd', got {layout!r}")
    if isinstance(upper, torch.Tensor) or upper not in (False, True):
        raise TypeError(f"upper must be True or False, got {upper!r}")
    checks.dtype("out_dtype", out_dtype, checks.FLOATS)


def _check(a: torch.Tensor, offsets: torch.Tensor | None, layout: str, *_: Any) -> None:
    checks.tensor("a", a, checks.FLOATS)
    if layout == "bsnd":
        checks.rank("a", a, ("B", "T", "H", "C"))
        checks.length("a's T", a.shape[1])
    elif a.dim() < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must have shape [..., C, C] in the contiguous layout, got {list(a.shape)}")
    if a.shape[-1] > _LARGEST_CHUNK:
        raise ValueError(f"a's chunk size must be at most {_LARGEST_CHUNK}, got {a.shape[-1]}")
    if offsets is None:
        return
    checks.tensor("cu_seqlens", offsets, checks.INDICES)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [n + 1], got {list(offsets.shape)}")
    if layout != "bsnd":
        raise ValueError(f"cu_seqlens needs layout='bsnd', got {layout!r}")
    if a.shape[0] != 1:
        raise ValueError(f"a must have B=1 with cu_seqlens, got shape {list(a.shape)}")
    checks.same_device(a=a, cu_seqlens=offsets)


def _check_values(a: torch.Tensor, offsets: torch.Tensor | None, *_: Any) -> None:
    if offsets is not None:
        checks.offsets("cu_seqlens", offsets, a.shape[1])


def _as_bsnd(a: torch.Tensor, layout: str) -> torch.Tensor:
    """A view, unless the dimensions before the last three cannot be merged."""
    if layout == "bsnd":
        return a
    return a.reshape(-1, a.shape[-3] if a.dim() > 2 else 1, *a.shape[-2:]).transpose(1, 2)


def _plan(
    inputs: Sequence[torch.Tensor], offsets: torch.Tensor | None, layout: str, upper: bool, dtype: torch.dtype
) -> Plan:
    """The inputs are A for the inverse, or X and its gradient for the backward pass."""
    site, shape = dispatch.site_of(inputs[0].device), tuple(inputs[0].shape)
    allocate = site.allocator(shape, dtype)
    if inputs[0].numel() == 0:
        return lambda *_: allocate()

    batch, length, heads, size = shape if layout == "bsnd" else (math.prod(shape[:-2]), shape[-1], 1, shape[-1])
    slots = batch * ceil_div(length, size) if offsets is None else length // size + len(offsets) + 1
    checks.length("the number of chunks", slots * heads)
    views = [_as_bsnd(tensor, layout) for tensor in inputs]
    copies = any(view.data_ptr() != tensor.data_ptr() for view, tensor in zip(views, inputs, strict=True))
    padded = max(power_of_two_from(size), 16)
    packing = {} if offsets is None else {"packed": True, "offset": offsets.dtype}
    names = ("a", "x") if len(inputs) == 1 else ("x", "g", "da")
    named: dict[str, Any] = dict(zip(names, [*views, _as_bsnd(allocate(), layout)], strict=True))
    launch = kernel(site.target, [*(view.dtype for view in views), dtype], padded, upper=upper, **packing).prepare(
        **named,
        offsets=offsets,
        grid=ceil_div(slots * heads * padded, _LARGEST_CHUNK),
    )

    def plan(*given: Any) -> torch.Tensor:
        (*inputs, offsets), result = given, allocate()
        tensors = [_as_bsnd(tensor, layout) for tensor in inputs] if copies else inputs
        launch(**dict(zip(names, [*tensors, result], strict=True)), offsets=offsets)
        return result

    return plan


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, offsets, ctx.layout, ctx.upper, _ = inputs
    # An inverse that is coarser than A would cost A's gradient its precision.
    ctx.dtype, ctx.recomputes = a.dtype, torch.finfo(output.dtype).eps > torch.finfo(a.dtype).eps
    ctx.save_for_backward(a if ctx.recomputes else output, offsets)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    saved, offsets = ctx.saved_tensors
    options = (offsets, ctx.layout, ctx.upper, ctx.dtype)
    inverse = _op.call(saved, *options) if ctx.recomputes else saved
    return (_backward_op.call(inverse, gradient, *options), None, None, None, None)


def _fake(first: torch.Tensor, *others: Any) -> torch.Tensor:
    return first.new_empty(first.shape, dtype=others[-1])


_OPTIONS = "Tensor? cu_seqlens, str layout, bool upper, ScalarType dtype"
_op = Op(
    f"chunked_inverse(Tensor a, {_OPTIONS}) -> Tensor",
    lambda a, *rest: _plan([a], *rest),
    _fake,
    check=_check,
    check_values=_check_values,
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    f"chunked_inverse_backward(Tensor x, Tensor gradient, {_OPTIONS}) -> Tensor",
    lambda x, gradient, *rest: _plan([x, gradient], *rest),
    _fake,
    check=lambda x, gradient, *rest: _check(x, *rest),
)
