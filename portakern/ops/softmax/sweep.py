"""Plans the launches of a kernel that is built on kernels/softmax/sweep.h or strip.h."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from portakern.ops import templates
from portakern.ops.operands import present
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.ops.softmax import sharing
from portakern.ops.softmax.sharing import Shape
from portakern.runtime import tuning
from portakern.runtime.arguments import VECTOR_BYTES

_BOTH_PASSES, _FIRST_PASS, _SECOND_PASS = range(3)  # softmax::Pass


def launch(
    plan: Plan,
    name: str,
    operands: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    dim: int,
    others: Mapping[str, Any],
    config: Mapping[str, Hashable],
    *,
    causal: bool = False,
    summarises: bool = True,
) -> None:
    """The operands are the first input, the second and the output, which is contiguous. `others` are its own."""
    site, given = plan.site, present(*operands)
    views, causal_dims = _as_rows([tensor.expand(given[0].shape) for tensor in given], dim, causal)
    first, writes = views[0], operands[2] is not None
    second, out = views[1] if operands[1] is not None else None, views[-1] if writes else None
    inputs, leader = present(first, second), views[-1 if writes else 0]

    width = VECTOR_BYTES // max(view.itemsize for view in views)
    size = first.shape[-1]
    across = size > 1 and leader.stride(-1) != 1
    shape = Shape(
        rows=first.numel() // size,
        size=size,
        width=width,
        input_bytes=sum(view.itemsize for view in inputs),
        inputs=len(inputs),
        ragged=causal or size % width != 0 or any(_phases(leader, width)),
        neighbours=max(first.shape[-2], 2) if across else 1,
        summarises=summarises,
        writes=writes,
    )
    limits = site.target, site.device.multiprocessors, site.device.most_threads
    may_take_strips = across and writes and summarises and not causal and all(_has_vectors(v, width) for v in views)
    shared = (may_take_strips and sharing.in_strips(shape, *limits)) or sharing.choose(shape, *limits)
    tuning.explain(lambda: f"softmax {name} on {site.target.name}: {tuning.described(shared)}, for {shape}.")

    def in_step(view: torch.Tensor | None) -> bool:
        if view is None:
            return True
        if shared.strips:
            return False
        return (size == 1 or view.stride(-1) == 1) and _phases(view, shared.width) == _phases(leader, shared.width)

    query_dim, key_dim = causal_dims or (0, 0)
    config = dict(
        config, first=first.dtype, second=inputs[-1].dtype, has_second=second is not None, output=leader.dtype,
        rank=first.dim(), first_in_step=in_step(first), second_in_step=in_step(second), causal=causal,
        query_dim=query_dim, key_dim=key_dim, width=shared.width, runs=shared.runs, edges=shared.edges,
        is_long=shared.long, across=shared.across, split=shared.parts > 1, threads=shared.thread_bound,
        cluster=shared.parts if shared.clustered else 1, resident=shared.resident, in_strips=shared.strips > 0,
    )  # fmt: skip
    rows_in_block = shared.threads // shared.lanes
    log2s: dict[str, Any] = {"log2_lanes": shared.lanes.bit_length() - 1, "log2_rows": rows_in_block.bit_length() - 1}
    if shared.strips:
        plan.launch(
            templates.kernel(f"softmax/{name}", **config), first=first, second=second, out=out, rows=shape.rows,
            **log2s, parts=1, kept=0, **others, block=shared.threads * shared.strips,
            grid=ceil_div(shape.rows // width, rows_in_block * shared.strips),
            shared_bytes=shared.exchanged_bytes(site.target),
        )  # fmt: skip
        return
    is_one_launch = shared.parts == 1 or shared.clustered or not summarises
    summaries = None if is_one_launch else plan.empty((shape.rows, shared.parts, 3), torch.float32)
    for which in [_BOTH_PASSES] if is_one_launch else [_FIRST_PASS, _SECOND_PASS]:
        plan.launch(
            templates.kernel(f"softmax/{name}", **config, **{"pass": which}), first=first, second=second, out=out,
            rows=shape.rows, **log2s, parts=shared.parts, kept=shared.kept, **others, summaries=summaries,
            grid=ceil_div(shape.rows, rows_in_block) * shared.parts, block=shared.threads,
            shared_bytes=shared.kept * shared.threads * shared.runs * shared.width * shape.input_bytes,
        )  # fmt: skip


def _has_vectors(view: torch.Tensor, width: int) -> bool:
    """Whether its rows lie side by side, in aligned groups of that many."""
    *outer, neighbours, size = view.shape
    steps = [step for step, count in zip(view.stride(), (*outer, 1, size), strict=True) if count > 1]
    is_aligned = all(x % width == 0 for x in (view.data_ptr() // view.itemsize, neighbours, *steps))
    return view.stride(-2) == 1 and is_aligned


def _phases(view: torch.Tensor, width: int) -> list[int]:
    """What decides where in a run of `width` elements each row starts."""
    strides = (stride if size > 1 else 0 for size, stride in zip(view.shape[:-1], view.stride(), strict=False))
    return [offset % width for offset in (view.data_ptr() // view.itemsize, *strides)]


def _as_rows(tensors: Sequence[torch.Tensor], dim: int, causal: bool) -> tuple[list[torch.Tensor], list[int]]:
    """Views with `dim` last and the others merged where all tensors allow it, and where a causal mask's two went."""
    tensors = [torch.atleast_1d(tensor) for tensor in tensors]
    shape = tensors[0].shape
    dim %= len(shape)
    apart = [len(shape) - 2, len(shape) - 1] if causal else []
    sizes: list[int] = []
    strides: list[list[int]] = []
    places: dict[int, int] = {}
    for n, size in enumerate(shape):
        steps = [tensor.stride(n) for tensor in tensors]
        if n == dim or (size == 1 and n not in apart):
            continue
        if sizes and n not in apart and strides[-1] == [size * step for step in steps]:
            size *= sizes.pop()
            strides.pop()
        places[n] = len(sizes)
        sizes.append(size)
        strides.append(steps)
    if not sizes:
        sizes, strides = [1], [[0] * len(tensors)]
    places[dim] = len(sizes)
    views = [
        tensor.as_strided([*sizes, shape[dim]], [*(steps[n] for steps in strides), tensor.stride(dim)])
        for n, tensor in enumerate(tensors)
    ]
    return views, [places[n] for n in apart]
