"""Softmax beside torch's, and beside a copy."""

from __future__ import annotations

import dataclasses
import functools

import torch

from portakern import reference
from portakern.bench import timing
from portakern.bench.measure import Contest, Row, copy_of, sample
from portakern.ops.softmax import softmax
from portakern.suite.accuracy import error_share, relative_error_share


def forward(device: torch.device, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Contest:
    x = torch.randn(rows, width, dtype=dtype, device=device)

    def error(y: torch.Tensor) -> float:
        some = sample(rows, device)
        results = (y[some], reference.softmax(x[some].double()), reference.softmax(x[some]))
        return max(error_share(*results), relative_error_share(*results))

    peers = {"torch": lambda: torch.softmax(x, -1), "copy": copy_of(x)}
    return Contest(lambda: softmax(x), peers, error, moved_bytes=2 * x.nbytes)


def host_time(device: torch.device) -> Contest:
    contest = forward(device, 4, 64)
    return dataclasses.replace(
        contest, peers={"torch": contest.peers["torch"]}, moved_bytes=0, timer=timing.host_microseconds
    )


def _row(table: str, rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    shape = f"{rows} x {width}" + (" fp32" if dtype == torch.float32 else "")
    return Row(table, shape, functools.partial(forward, rows=rows, width=width, dtype=dtype))


ROWS = [
    *(
        _row("softmax", *shape)
        for shape in ((262144, 128), (65536, 1024), (16384, 8192), (8192, 50257), (4096, 128256))
    ),
    _row("softmax", 4096, 50257, torch.float32),
    _row("softmax, few rows", 8, 262144, torch.float32),
    Row("host time", "softmax 4 x 64", host_time),
]
