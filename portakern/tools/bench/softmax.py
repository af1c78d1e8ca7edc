"""Softmax and cross-entropy beside torch's, and beside a copy."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from portakern import reference
from portakern.ops.softmax import cross_entropy, softmax
from portakern.suite.accuracy import error_share, relative_error_share
from portakern.tools.bench.measure import Call, Contest, Row, copy_of, on_the_host, sample
from portakern.tools.bench.random_shapes import random_size, row_of

BF16, FP32 = torch.bfloat16, torch.float32

_LARGE = ((262144, 128), (65536, 1024), (16384, 8192), (8192, 50257), (4096, 128256), (4096, 50257, FP32))
_ODD_WIDTHS = (33, 47, 65, 127, 265, 1033, 2049, 4099, 8201, 16411, 50257, 100003, 200019, 500009, 1000003)
_SWEEP_ELEMENTS = 2**27  # 256 MiB in 16 bits


def forward(device: torch.device, rows: int, width: int, dtype: torch.dtype = BF16) -> Contest:
    return _along(torch.randn(rows, width, dtype=dtype, device=device), -1)


def along_the_middle(device: torch.device, outer: int, size: int, inner: int, dtype: torch.dtype = BF16) -> Contest:
    return _along(torch.randn(outer, size, inner, dtype=dtype, device=device), 1)


def _along(x: torch.Tensor, dim: int) -> Contest:
    def error(y: torch.Tensor) -> float:
        some = sample(len(x), x.device, max(2, min(64, 2**23 // x[0].numel())))
        results = (y[some], reference.softmax(x[some].double(), dim), reference.softmax(x[some], dim))
        return max(error_share(*results), relative_error_share(*results))

    peers = {"torch": lambda: torch.softmax(x, dim), "copy": copy_of(x)}
    return Contest(lambda: softmax(x, dim), peers, error, moved_bytes=2 * x.nbytes)


def _gradient(function: Callable[..., Any], x: torch.Tensor, upstream: torch.Tensor | None = None) -> torch.Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream)[0]


def backward(device: torch.device, rows: int, width: int, dtype: torch.dtype = BF16) -> Contest:
    x, upstream = torch.randn(2, rows, width, dtype=dtype, device=device)

    def backward_of(function: Callable[..., Any]) -> Call:
        leaf = x.detach().requires_grad_()
        y = function(leaf, -1)
        return lambda: torch.autograd.grad(y, leaf, upstream, retain_graph=True)[0]

    def error(dx: torch.Tensor) -> float:
        some = sample(rows, device)
        twins = (_gradient(reference.softmax, x[some].to(t), upstream[some].to(t)) for t in (torch.float64, dtype))
        return error_share(dx[some], next(twins), next(twins), factor=3)

    peers = {"torch": backward_of(torch.softmax), "copy": copy_of(x)}
    return Contest(backward_of(softmax), peers, error, moved_bytes=3 * x.nbytes, peer_work={"copy": 2 / 3})


def loss(device: torch.device, rows: int, width: int, dtype: torch.dtype = BF16) -> Contest:
    """Forward and backward."""
    logits, target = torch.randn(rows, width, dtype=dtype, device=device), torch.randint(width, (rows,), device=device)

    def both_passes(function: Callable[..., Any]) -> Call:
        return lambda: _gradient(lambda x: function(x, target), logits)

    def error(gradient: torch.Tensor) -> float:
        some = sample(rows, device)

        def share_of_mean(x: torch.Tensor) -> Any:
            return reference.cross_entropy(x, target[some], reduction="sum") / rows

        truth, baseline = (_gradient(share_of_mean, logits[some].to(t)) for t in (torch.float64, dtype))
        return error_share(gradient[some], truth, baseline, factor=3)

    compiled = torch.compile(lambda x, target: functional.cross_entropy(x, target), dynamic=False)
    peers = {"torch": both_passes(functional.cross_entropy), "compiled": both_passes(compiled), "copy": copy_of(logits)}
    return Contest(both_passes(cross_entropy), peers, error, moved_bytes=3 * logits.nbytes, peer_work={"copy": 2 / 3})


def host_time(device: torch.device) -> Contest:
    contest = forward(device, 4, 64)
    return on_the_host(contest, contest.peers["torch"])


def _row(table: str, set_up: Callable[..., Contest], *shape: Any) -> Row:
    label = " x ".join(str(size) for size in shape if size != FP32) + " fp32" * (FP32 in shape)
    return Row(table, label, lambda device: set_up(device, *shape))


def _of_width(width: int) -> Row:
    rows = -(-_SWEEP_ELEMENTS // width)
    return Row("softmax of 256 MiB, by width", str(width), functools.partial(forward, rows=rows, width=width))


ROWS = [
    *(_row("softmax", forward, *shape) for shape in _LARGE),
    _row("softmax, few rows", forward, 8, 262144, FP32),
    *(_row("softmax backward", backward, *shape) for shape in _LARGE),
    *(_row("cross-entropy, forward and backward", loss, *shape) for shape in ((8192, 50257), (4096, 128256))),
    *(
        _row("softmax along the middle", along_the_middle, *shape)
        for shape in ((64, 1024, 1024), (64, 2, 262144), (16, 21, 262144, FP32), (65536, 128, 4, FP32))
    ),
    *map(_of_width, sorted((*(2**n for n in range(5, 21)), *_ODD_WIDTHS))),
    Row("host time", "softmax 4 x 64", host_time),
]


def random_row(chance: random.Random) -> Row:
    width, kind = random_size(chance, 32, 262144), chance.choice(("forward", "backward"))
    shape = {"rows": random_size(chance, 2**20, 2**28) // width, "width": width}
    return row_of(f"softmax {kind}", {"forward": forward, "backward": backward}[kind], shape)
