"""Linear cross-entropy beside a linear layer and cross-entropy, and its 16-bit product beside torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from portakern import reference
from portakern.ops.plan import Plan
from portakern.ops.softmax import cross_entropy, linear_cross_entropy
from portakern.ops.softmax.linear import products
from portakern.ops.softmax.linear.chunk import Chunk
from portakern.runtime import dispatch
from portakern.suite.accuracy import error_share
from portakern.tools.bench.measure import Call, Contest, Row, sample

BF16 = torch.bfloat16
_SHAPES = ((16384, 768, 50304), (8192, 4096, 128256))
_CHECKED_ROWS = 1024  # at a time


def _gradients(function: Callable[..., Any], x: Any, weight: Any, target: Any, learns: bool = True) -> Sequence[Any]:
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_(learns)
    return torch.autograd.grad(function(x, weight, target), (x, weight) if learns else (x,))


def _unfused(loss: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, weight, target: loss(functional.linear(x, weight), target)


def loss(device: torch.device, N: int, K: int, V: int, learns: bool = True) -> Contest:
    """Forward and backward, with or without the weight's gradient. The truth is in fp32, since fp64 is too slow."""
    x, weight = torch.randn(N, K, dtype=BF16, device=device), torch.randn(V, K, dtype=BF16, device=device) * K**-0.5
    target = torch.randint(V, (N,), device=device)

    def share_of_mean(*inputs: torch.Tensor) -> Any:
        return reference.linear_cross_entropy(*inputs, reduction="sum") / N

    def error(ours: Sequence[torch.Tensor]) -> float:
        wide, parts = weight.float(), []
        sums = [torch.zeros_like(wide)] if learns else []
        for rows, own_target in zip(x.float().split(_CHECKED_ROWS), target.split(_CHECKED_ROWS), strict=True):
            of_rows, *of_weight = _gradients(share_of_mean, rows, wide, own_target, learns)
            parts.append(of_rows)
            sums = [total.add_(part) for total, part in zip(sums, of_weight, strict=True)]
        shares = []
        for result, truth, baseline in zip(ours, [torch.cat(parts), *sums], peers["torch"](), strict=True):
            some = sample(len(result), device, 4096)
            shares.append(error_share(result[some], truth[some], baseline[some], factor=3))
        return max(shares)

    def both_passes(function: Callable[..., Any]) -> Call:
        return functools.partial(_gradients, function, x, weight, target, learns)

    peers = {"unfused": both_passes(_unfused(cross_entropy)), "torch": both_passes(_unfused(functional.cross_entropy))}
    operations = 2 * (2 + learns) * N * K * V
    return Contest(both_passes(linear_cross_entropy), peers, error, operations=operations, weighs=True)


def product(device: torch.device, M: int, N: int, K: int) -> Contest:
    """aᵀ b for [K, M] and [K, N], by the kernel that makes the weight's gradient."""
    a, b = (torch.randn(K, size, dtype=BF16, device=device) for size in (M, N))
    plan = Plan(dispatch.site_of(device), [a, b])
    out, tiles = plan.empty((M, N), BF16), products.choose("weight", BF16, plan.site.target)
    left, right = plan.tensors
    products.gradient(plan, "weight", tiles, left, right, out[None], Chunk(None, 0, K))

    def error(out: torch.Tensor) -> float:
        some = sample(M, device)
        return error_share(out[some], a.T[some].double() @ b.double(), a.T[some] @ b)

    ours = functools.partial(plan.finished(out), a, b)
    return Contest(ours, {"torch": lambda: a.T @ b}, error, operations=2 * M * N * K)


def _row(table: str, set_up: Callable[..., Contest], letters: str, shape: Sequence[int], **options: Any) -> Row:
    label = " ".join(f"{letter}{size}" for letter, size in zip(letters, shape, strict=True))
    return Row(table, label, lambda device: set_up(device, *shape, **options))


ROWS = [
    *(_row("linear cross-entropy, forward and backward", loss, "NKV", shape) for shape in _SHAPES),
    _row("linear cross-entropy with a frozen weight", loss, "NKV", _SHAPES[1], learns=False),
    *(_row("bf16 product", product, "MNK", shape) for shape in ((8192,) * 3, *((V, K, N) for N, K, V in _SHAPES))),
]
