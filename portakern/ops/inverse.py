"""The inverse of unit triangular chunks, as linear attention's delta rule needs it."""

from __future__ import annotations

from typing import Any

import torch

from portakern import arrays, dispatch, settings
from portakern.kernel import Kernel
from portakern.ops import checks, plans, registry
from portakern.targets import Target

_LARGEST_CHUNK = 128  # also the rows that one block takes

_plans = plans.Plans()


def chunked_inverse(
    a: Any, *, layout: str = "contiguous", upper: bool = False, cu_seqlens: Any = None, out_dtype: Any = None
) -> Any:
    """(I + A)⁻¹ for each C x C chunk, where A is the chunk's strictly lower triangle. The rest of it is ignored.

    Args:
        a: [..., C, C] if `layout` is "contiguous". [B, T, H, C] if it is "bsnd": row t of a sequence is then
            row t mod C of its chunk, and a short last chunk is inverted at its own size. C is at most 128.
        out_dtype: the input's by default.
    """
    checks.not_implemented("chunked_inverse", upper=upper, cu_seqlens=cu_seqlens is not None)
    if registry.is_direct(a):
        return _run(a, layout, out_dtype)
    if not isinstance(a, torch.Tensor):
        return arrays.call_with_tensors(chunked_inverse, a=a, layout=layout, out_dtype=out_dtype)
    _check(a, layout, out_dtype)
    return _op(a, layout, out_dtype)


def kernel(target: Target, input: torch.dtype, output: torch.dtype, chunk: int) -> Kernel:
    # A block loads, solves and stores in turn, so it takes several at once to keep the memory busy.
    resident = 1 if target.bulky_operands else min(8, 384 // chunk)
    return plans.kernel("chunked_inverse", input=input, output=output, chunk=chunk, resident=resident)


def default_kernels(target: Target) -> dict[str, Kernel]:
    return {f"fp32 C={chunk}": kernel(target, torch.float32, torch.float32, chunk) for chunk in (32, 64, 128)}


def _check(a: torch.Tensor, layout: str, out_dtype: torch.dtype | None) -> None:
    checks.tensor("a", a, checks.FLOATS)
    checks.dtype("out_dtype", out_dtype, checks.FLOATS)
    if layout == "bsnd":
        checks.rank("a", a, ("B", "T", "H", "C"))
        checks.length("a's T", a.shape[1])
    elif layout != "contiguous":
        raise ValueError(f"layout must be 'contiguous' or 'bsnd', got {layout!r}")
    elif a.dim() < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must have shape [..., C, C] in the contiguous layout, got {list(a.shape)}")
    if a.shape[-1] > _LARGEST_CHUNK:
        raise ValueError(f"a's chunk size must be at most {_LARGEST_CHUNK}, got {a.shape[-1]}")


def _run(a: torch.Tensor, layout: str, out_dtype: torch.dtype | None) -> Any:
    key = (settings.current(), plans.layout_of(a), layout, out_dtype)
    return (_plans.get(key) or _plans.add(key, _plan(a, layout, out_dtype)))(a)


def _as_bsnd(a: torch.Tensor, layout: str) -> torch.Tensor:
    """A view, unless the dimensions before the last three cannot be merged."""
    if layout == "bsnd":
        return a
    return a.reshape(-1, a.shape[-3] if a.dim() > 2 else 1, *a.shape[-2:]).transpose(1, 2)


def _plan(a: torch.Tensor, layout: str, out_dtype: torch.dtype | None) -> plans.Plan:
    _check(a, layout, out_dtype)
    site, shape, output = dispatch.site_of(a.device), tuple(a.shape), out_dtype or a.dtype
    if a.numel() == 0:
        return lambda a: site.empty(shape, dtype=output)

    sequences = _as_bsnd(a, layout)
    copies = sequences.data_ptr() != a.data_ptr()
    batch, length, heads, size = sequences.shape
    chunks, padded = batch * plans.ceil_div(length, size) * heads, max(plans.power_of_two_from(size), 16)
    checks.length("the number of chunks", chunks)
    launch = kernel(site.target, a.dtype, output, padded).prepare(
        sequences,
        _as_bsnd(site.empty(shape, dtype=output), layout),
        grid=plans.ceil_div(chunks * padded, _LARGEST_CHUNK),
    )

    def plan(a: torch.Tensor) -> torch.Tensor:
        x = site.empty(shape, dtype=output)
        launch(_as_bsnd(a, layout) if copies else a, x)
        return x

    return plan


def _fake(a: torch.Tensor, layout: str, out_dtype: torch.dtype | None) -> torch.Tensor:
    return a.new_empty(a.shape, dtype=out_dtype)


_op = registry.register("chunked_inverse(Tensor a, str layout, ScalarType? out_dtype) -> Tensor", _run, _fake)
