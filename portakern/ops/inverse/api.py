"""`pk.chunked_inverse`, and the torch ops behind it."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks
from portakern.ops.inverse import chunks
from portakern.ops.op import Op
from portakern.runtime import arrays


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
    if a.shape[-1] > chunks.LARGEST:
        raise ValueError(f"a's chunk size must be at most {chunks.LARGEST}, got {a.shape[-1]}")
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
    lambda plan, a, *rest: chunks.solve(plan, [a], *rest),
    _fake,
    check=_check,
    check_values=_check_values,
    save=_save,
    differentiate=_differentiate,
)
_backward_op = Op(
    f"chunked_inverse_backward(Tensor x, Tensor gradient, {_OPTIONS}) -> Tensor",
    lambda plan, x, gradient, *rest: chunks.solve(plan, [x, gradient], *rest),
    _fake,
    check=lambda x, gradient, *rest: _check(x, *rest),
)
