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
from portakern.ops.softmax.linear.chunk import Chunk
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


class _Steps:
    """A method for each step. They share one chunk's scratch memory, of which a shorter chunk takes the start."""

    def __init__(self, plan: Plan, x: Any, weight: Any, target: Any, bias: Any, options: Options) -> None:
        self.plan, self.target, self.options, self.dtype = plan, target, options, x.dtype
        (N, K), V = x.shape, len(weight)
        self.x, self.weight = as_source(plan, x), as_source(plan, weight)
        self.bias = None if bias is None else contiguous(plan, bias, FP32)
        self.folded = x.dtype == torch.bfloat16 and not options.softcap and not options.smoothing
        self.logit_tiles = products.choose("logits", x.dtype, plan.site.target)
        self.weight_tiles = products.choose("weight", x.dtype, plan.site.target)
        pitch = round_up(V, _LINE_BYTES // x.itemsize)
        self.size = size = _chunk_rows(plan, N, K, pitch * x.itemsize, self.logit_tiles.rows)
        tuning.explain(lambda: f"linear cross-entropy: {N} rows in chunks of {size}.")

        self.order, self.count, self.cols = (plan.empty(shape, INT32) for shape in ((N,), (), (size,)))
        self.chosen, self.scales = (plan.empty((size,), FP32) for _ in range(2))
        self.rows = plan.empty((size, self.x.shape[1]), x.dtype)
        self.terms = plan.empty((size, pitch), x.dtype)[:, : round_up(V, VECTOR_BYTES // x.itemsize)]
        self.statistics = plan.empty((size, ceil_div(V, self.logit_tiles.cols), 2 + (options.smoothing > 0)), FP32)
        self.x_tiles, splits = products.choose_with_splits(plan.site, x.dtype, size, K, V)
        self.parts = plan.empty((splits, size, K), FP32)

    def in_order(self) -> list[Chunk]:
        N = len(self.x)
        share = round_up(ceil_div(N, _MOST_ORDERING_BLOCKS), _THREADS)
        self.plan.launch(
            templates.kernel("linear_loss/order", target=self.target.dtype), targets=self.target,
            ignored=self.options.ignored, order=self.order, count=self.count, share=share, grid=ceil_div(N, share),
        )  # fmt: skip
        return [Chunk(self.count, first, min(self.size, N - first)) for first in range(0, N, self.size)]

    def gather(self, chunk: Chunk) -> None:
        self.plan.launch(
            templates.kernel("linear_loss/gather", element=self.dtype, target=self.target.dtype), **chunk.fields(),
            order=self.order[chunk.first :], x=self.x, weight=self.weight, targets=self.target, bias=self.bias,
            softcap=self.options.softcap, rows=self.rows, cols=self.cols, chosen=self.chosen,
            grid=ceil_div(chunk.size * self.plan.site.target.wave_size, _THREADS),
        )  # fmt: skip

    def logits(self, chunk: Chunk, keeps_terms: bool) -> None:
        tiles, options = self.logit_tiles, self.options
        config = tiles.config("logits", self.dtype, self.plan.site.target)
        self.plan.launch(
            templates.kernel("linear_loss/logits", folded=self.folded, **config), rows=self.rows[: chunk.size],
            weight=self.weight, **chunk.fields(), cols=self.cols, chosen=self.chosen, bias=self.bias,
            softcap=options.softcap, smooths=options.smoothing > 0, statistics=self.statistics,
            terms=self.terms if keeps_terms else None, jobs=tiles.count(chunk.size, len(self.weight)),
        )  # fmt: skip

    def finish(self, chunk: Chunk, upstream: Any, losses: Any, counts: Any, wanted: Sequence[bool]) -> None:
        options, tile_cols = self.options, self.logit_tiles.cols
        self.plan.launch(
            templates.kernel("linear_loss/finish", element=self.dtype, folded=self.folded, tile_cols=tile_cols),
            **chunk.fields(), order=self.order[chunk.first :], cols=self.cols, chosen=self.chosen,
            statistics=self.statistics, classes=len(self.weight), averages=options.averages,
            depth=self.weight_tiles.depth, softcap=options.softcap, smoothing=options.smoothing,
            confidence=1 - options.smoothing,
            gain=_HALF_GAIN if self.dtype == torch.float16 and upstream is None else 1.0, upstream=upstream,
            losses=losses, counts=counts, terms=self.terms if any(wanted) else None,
            rows=self.rows if wanted[1] else None, scales=self.scales, grid=chunk.size,
        )  # fmt: skip

    def x_gradient(self, chunk: Chunk, out: Any) -> None:
        parts = self.parts[:, : chunk.size]
        products.gradient(self.plan, "x", self.x_tiles, self.terms[: chunk.size], self.weight, parts, chunk)
        scaling.launch(self.plan, out, parts, self.scales, chunk, self.order[chunk.first :])

    def weight_gradient(self, chunk: Chunk, out: Any) -> None:
        """Folded rows have each taken their own scale. The others all have the same."""
        products.gradient(
            self.plan, "weight", self.weight_tiles, self.terms[: chunk.size], self.rows[: chunk.size], out[None],
            chunk, scale=None if self.folded else self.scales, ends=chunk.first + chunk.size == len(self.x),
        )  # fmt: skip

    def bias_gradient(self, chunk: Chunk, out: Any) -> None:
        self.plan.launch(
            templates.kernel("linear_loss/bias_gradient", element=self.dtype), **chunk.fields(), terms=self.terms,
            scales=self.scales, out=out, grid=ceil_div(len(out) * self.dtype.itemsize, _LINE_BYTES),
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

    steps = _Steps(plan, x, weight, target, bias, options)
    chunks = steps.in_order()
    sums = dweight if dweight is None or kept == FP32 or len(chunks) <= _MOST_ROUNDINGS else plan.empty((V, K), FP32)
    for chunk in chunks:
        steps.gather(chunk)
        steps.logits(chunk, any(wanted))
        steps.finish(chunk, upstream, losses, counts, wanted)
        if dx is not None and K:
            steps.x_gradient(chunk, dx)
        if sums is not None and K:
            steps.weight_gradient(chunk, sums)
        if dbias is not None:
            steps.bias_gradient(chunk, dbias)
    if sums is not None and sums is not dweight:
        scaling.launch(plan, dweight, sums[None], None)
    return losses, counts, dx, dweight, dbias
