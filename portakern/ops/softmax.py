"""Softmax along any dimension."""

from __future__ import annotations

import operator
from typing import Any

import torch

from portakern import arrays, dispatch, settings
from portakern.arguments import VECTOR_BYTES
from portakern.kernel import Kernel
from portakern.ops import checks, plans, registry
from portakern.targets import Target

_VECTORS = 4  # that a lane has in flight
_MOST_THREADS, _USUAL_THREADS = 512, 256

_plans = plans.Plans()


def softmax(
    x: Any, dim: int = -1, dtype: Any = None, *, scale: float = 1.0, causal: bool = False, mask: Any = None
) -> Any:
    """`torch.softmax`: x is cast to `dtype` first, and a row that is all -inf gives NaN."""
    if scale != 1.0 or causal or mask is not None:
        checks.not_implemented("softmax", scale=scale != 1.0, causal=causal, mask=mask is not None)
    if registry.is_direct(x):
        return _run(x, dim, dtype)
    if not isinstance(x, torch.Tensor):
        return arrays.call_with_tensors(softmax, x=x, dim=dim, dtype=dtype)
    _check(x, dim, dtype)
    if dtype is None and x.is_cuda and registry.autocast_dtype(x):
        dtype = torch.float32  # as torch's own softmax does
    return _op(x, dim, dtype)


def kernel(input: torch.dtype, output: torch.dtype, rank: int = 2, contiguous: bool = True) -> Kernel:
    return plans.kernel(
        "softmax", input=input, output=output, rank=rank, contiguous=contiguous, vectors=_VECTORS,
        threads=_MOST_THREADS, resident=1,
    )  # fmt: skip


def default_kernels(target: Target) -> dict[str, Kernel]:
    return {"bf16": kernel(torch.bfloat16, torch.bfloat16), "fp32": kernel(torch.float32, torch.float32)}


def _check(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> None:
    checks.tensor("x", x, checks.FLOATS)
    checks.dtype("dtype", dtype, checks.FLOATS)
    if not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {list(x.shape)}, got {dim}")
    checks.length("x's size along dim", x.shape[dim] if x.dim() else 1)


def _run(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    try:
        key = (settings.current(), x.device, x.dtype, x.shape, x.stride(), dim, dtype)
        plan = _plans.get(key)
    except (RuntimeError, TypeError):
        _check(x, dim, dtype)
        raise
    return (plan or _plans.add(key, _plan(x, dim, dtype)))(x)


def _plan(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> plans.Plan:
    _check(x, dim, dtype)
    site, shape, output = dispatch.site_of(x.device), tuple(x.shape), dtype or x.dtype
    empty = site.empty
    if x.numel() == 0:
        return lambda x: empty(shape, dtype=output)

    rows_in, rows_out = _as_rows(x, empty(shape, dtype=output), operator.index(dim))
    width = rows_in.shape[-1]
    rows = x.numel() // width
    contiguous = width == 1 or rows_in.stride(-1) == rows_out.stride(-1) == 1
    vectors = plans.ceil_div(width * x.itemsize, VECTOR_BYTES)
    most = min(_MOST_THREADS, site.device.most_threads)
    lanes = min(plans.power_of_two_from(plans.ceil_div(vectors, _VECTORS)), most)
    if not contiguous:  # neighbouring lanes had better take neighbouring rows, if there are rows enough
        lanes = min(lanes, plans.power_of_two_from(site.device.multiprocessors * _MOST_THREADS // rows))
    # A row that starts off a vector's border spans one more vector, which should not cost a second batch.
    elif width * x.itemsize % VECTOR_BYTES and vectors == lanes * _VECTORS:
        lanes = min(2 * lanes, most)
    threads = max(lanes, min(_USUAL_THREADS, most))
    launch = kernel(x.dtype, output, rows_in.dim(), contiguous).prepare(
        rows_in, rows_out, rows, lanes.bit_length() - 1, grid=plans.ceil_div(rows * lanes, threads), block=threads
    )

    def plan(x: torch.Tensor) -> torch.Tensor:
        y = empty(shape, dtype=output)
        launch(x, y)
        return y

    return plan


def _as_rows(x: torch.Tensor, y: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views with `dim` last, and the other dimensions merged wherever both tensors allow it."""
    x, y = (torch.atleast_1d(tensor).movedim(dim, -1) for tensor in (x, y))
    merged: list[tuple[int, int, int]] = []
    for size, x_stride, y_stride in zip(x.shape[:-1], x.stride(), y.stride(), strict=False):
        if merged and merged[-1][1:] == (size * x_stride, size * y_stride):
            merged[-1] = (merged[-1][0] * size, x_stride, y_stride)
        elif size > 1:
            merged.append((size, x_stride, y_stride))
    sizes, x_strides, y_strides = zip(*(merged or [(1, 0, 0)]), (x.shape[-1], x.stride(-1), y.stride(-1)), strict=True)
    return x.as_strided(sizes, x_strides), y.as_strided(sizes, y_strides)


def _fake(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


_op = registry.register("softmax(Tensor x, int dim, ScalarType? dtype) -> Tensor", _run, _fake)
