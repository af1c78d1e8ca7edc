"""Plans linear cross-entropy: a chunk of rows at a time, with the gradients made while the chunk's logits exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portakern.ops import templates
from portakern.ops.operands import as_source, contiguous
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.ops.softmax.linear import products, scaling
from portakern.runtime import tuning
from portakern.runtime.arguments import VECTOR_BYTES
from portakern.runtime.targets import KIB

FP32, INT32 = torch.float32, torch.int32

_THREADS, _MOST_ORDERING_BLOCKS = 256, 64
_LINE_BYTES = 128
_CHUNK_BYTES, _USUAL_CHUNKS = 512 * KIB**2, 4
_ROWS_PER_MULTIPROCESSOR = 8  # in a chunk; with fewer, reading the weight and its gradient would set the pace
_MOST_ROUNDINGS = 8  # that a sum in bfloat16 takes within the accuracy rule
_HALF_GAIN = 2.0**14  # lifts small probabilities out of float16's subnormal range


class Options(NamedTuple):
    softcap: float
    ignored: int
    averages: bool
    smoothing: float


def kept_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of a gradient that has yet to meet the upstream one. float16 has the range only after loss scaling."""
    return FP32 if dtype == torch.float16 else dtype


def _chunk_rows(plan: Plan, N: int, K: int, row_bytes: int, step: int) -> int:
    """A quarter of the rows, or as many as a set number of bytes hold."""
    least = _ROWS_PER_MULTIPROCESSOR * plan.site.device.multiprocessors // step * step
    most = max(_CHUNK_BYTES // row_bytes // step * step, step)
    rows = min(max(round_up(ceil_div(N, _USUAL_CHUNKS), step), least), most)
    # Larger chunks, where they take less memory than summing the weight's gradient in fp32 would.
    if rows < N / _MOST_ROUNDINGS <= rows + 2 * K:
        return round_up(ceil_div(N, _MOST_ROUNDINGS), step)
    return min(round_up(ceil_div(N, ceil_div(N, rows)), step), N)


class _Chunks:
    """What all the chunks share."""

    def __init__(self, plan: Plan, x: Any, weight: Any, target: Any, bias: Any, options: Options) -> None:
        self.plan, self.target, self.options, self.dtype = plan, target, options, x.dtype
        (N, K), self.classes = x.shape, len(weight)
        self.x, self.weight = as_source(plan, x), as_source(plan, weight)
        self.bias = None if bias is None else contiguous(plan, bias, FP32)
        self.folded = x.dtype == torch.bfloat16 and not options.softcap and not options.smoothing
        self.tiles = {role: products.choose(role, x.dtype, plan.site.target) for role in products.ROLES}
        self.pitch = round_up(self.classes, _LINE_BYTES // x.itemsize)
        self.size = _chunk_rows(plan, N, K, self.pitch * x.itemsize, self.tiles["logits"].rows)
        tuning.explain(lambda: f"linear cross-entropy: {N} rows in chunks of {self.size}.")

        self.order, self.count = plan.empty((N,), INT32), plan.empty((), INT32)
        share = round_up(ceil_div(N, _MOST_ORDERING_BLOCKS), _THREADS)
        plan.launch(
            templates.kernel("linear_loss/order", target=target.dtype), targets=target, ignored=options.ignored,
            order=self.order, count=self.count, share=share, grid=ceil_div(N, share),
        )  # fmt: skip

    def logits(self, chunk: dict[str, Any], rows: Any, terms: Any) -> dict[str, Any]:
        """Fills `rows` and `terms`, and gives what else `finish` needs."""
        plan, size, tiles, softcap = self.plan, chunk["size"], self.tiles["logits"], self.options.softcap
        labels: dict[str, Any] = {"cols": plan.empty((size,), INT32), "chosen": plan.empty((size,), FP32)}
        plan.launch(
            templates.kernel("linear_loss/gather", element=self.dtype, target=self.target.dtype), **chunk,
            order=self.order[chunk["first"] :], x=self.x, weight=self.weight, targets=self.target, bias=self.bias,
            softcap=softcap, rows=rows, **labels, grid=ceil_div(size * plan.site.target.wave_size, _THREADS),
        )  # fmt: skip
        smooths = self.options.smoothing > 0
        statistics = plan.empty((size, ceil_div(self.classes, tiles.cols), 2 + smooths), FP32)
        config = tiles.config("logits", self.dtype, plan.site.target)
        plan.launch(
            templates.kernel("linear_loss/logits", folded=self.folded, **config), rows=rows, weight=self.weight,
            **chunk, **labels, bias=self.bias, softcap=softcap, smooths=smooths, statistics=statistics, terms=terms,
            jobs=tiles.count(size, self.classes),
        )  # fmt: skip
        return {**labels, "statistics": statistics}

    def finish(self, chunk: dict[str, Any], **tensors: Any) -> torch.Tensor:
        """Gives each row's scale."""
        options, scales = self.options, self.plan.empty((chunk["size"],), FP32)
        config = {"element": self.dtype, "folded": self.folded, "tile_cols": self.tiles["logits"].cols}
        gain = _HALF_GAIN if self.dtype == torch.float16 and tensors["upstream"] is None else 1.0
        self.plan.launch(
            templates.kernel("linear_loss/finish", **config), **chunk, order=self.order[chunk["first"] :],
            classes=self.classes, averages=options.averages, depth=self.tiles["weight"].depth, softcap=options.softcap,
            smoothing=options.smoothing, gain=gain, **tensors, scales=scales, grid=chunk["size"],
        )  # fmt: skip
        return scales

    def x_gradient(self, chunk: dict[str, Any], terms: Any, scales: Any, out: Any) -> None:
        plan, tiles, shape = self.plan, self.tiles["x"], (chunk["size"], out.shape[1])
        parts = plan.empty((products.splits(plan, tiles, *shape, self.classes), *shape), FP32)
        products.gradient(plan, "x", tiles, terms, self.weight, parts, chunk)
        scaling.launch(plan, out, parts, scales, chunk, self.order[chunk["first"] :])

    def weight_gradient(self, chunk: dict[str, Any], terms: Any, scales: Any, rows: Any, out: Any) -> None:
        """Folded rows have each taken their own scale. The others all have the same."""
        options = {"adds": chunk["first"] > 0, "ends": chunk["first"] + chunk["size"] == len(self.x)}
        options["scale"] = None if self.folded else scales
        products.gradient(self.plan, "weight", self.tiles["weight"], terms, rows, out[None], chunk, **options)

    def bias_gradient(self, chunk: dict[str, Any], terms: Any, scales: Any, out: Any) -> None:
        self.plan.launch(
            templates.kernel("linear_loss/bias_gradient", element=self.dtype), **chunk, terms=terms, scales=scales,
            out=out, adds=chunk["first"] > 0, grid=self.pitch * self.dtype.itemsize // _LINE_BYTES,
        )  # fmt: skip


def run(
    plan: Plan, x: Any, weight: Any, target: Any, bias: Any, upstream: Any, options: Options, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """Each row's loss and count; then those gradients of x, weight and bias that are wanted, and None for the others.

    They are the gradients of the rows' sum or mean, in which `upstream` weighs the rows if it is given.
    """
    (N, K), V, kept = x.shape, len(weight), kept_dtype(x.dtype)
    losses, counts = plan.empty((N,), FP32), plan.empty((N,), FP32)
    forms = zip(wanted, ((N, K), (V, K), (V,)), (kept, kept, FP32), strict=True)
    dx, dweight, dbias = gradients = [plan.empty(shape, dtype) if wants else None for wants, shape, dtype in forms]
    if N == 0:
        return losses, counts, *(None if gradient is None else plan.fill(gradient) for gradient in gradients)

    chunks = _Chunks(plan, x, weight, target, bias, options)
    firsts = range(0, N, chunks.size)
    all_rows = plan.empty((chunks.size, chunks.x.shape[1]), x.dtype)
    all_terms = plan.empty((chunks.size, chunks.pitch), x.dtype)[:, : round_up(V, VECTOR_BYTES // x.itemsize)]
    sums_in_place = kept == FP32 or len(firsts) <= _MOST_ROUNDINGS
    sums = dweight if sums_in_place or dweight is None else plan.empty((V, K), FP32)
    for first in firsts:
        size = min(chunks.size, N - first)
        chunk = {"count": chunks.count, "first": first, "size": size}
        rows, terms = all_rows[:size], all_terms[:size] if any(wanted) else None
        scales = chunks.finish(
            chunk, **chunks.logits(chunk, rows, terms), upstream=upstream, losses=losses, counts=counts, terms=terms,
            rows=None if sums is None else rows,
        )  # fmt: skip
        if dx is not None and K:
            chunks.x_gradient(chunk, terms, scales, dx)
        if sums is not None and K:
            chunks.weight_gradient(chunk, terms, scales, rows, sums)
        if dbias is not None:
            chunks.bias_gradient(chunk, terms, scales, dbias)
    if sums is not None and sums is not dweight:
        scaling.launch(plan, dweight, sums[None], None)
    return losses, counts, dx, dweight, dbias
