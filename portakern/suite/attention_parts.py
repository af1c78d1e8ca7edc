"""The cases of what goes with attention: rotary embedding, and merging."""

from __future__ import annotations

from typing import Any

import torch

from portakern import reference
from portakern.ops.attention import attention
from portakern.ops.attention.merge import merge_attention
from portakern.ops.attention.rope import rope
from portakern.suite.accuracy import error_share, require_equal
from portakern.suite.attention_inputs import BF16, FP16, FP32, dense
from portakern.suite.case import Cases, Scale, Trial


def _tables(trial: Trial, positions: int, pairs: int) -> dict[str, Any]:
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
    return {"cos": trial.tensor(angles.cos(), FP32), "sin": trial.tensor(angles.sin(), FP32)}


def rotation(trial: Trial, dtype: torch.dtype, D: int, R: int, interleaved: bool = False, start: int = 0) -> None:
    """Queries and keys with different head counts, as slices of one projection."""
    tables = _tables(trial, start + 9, R // 2)
    positions = trial.integers(2, 9, low=start, high=start + 8, dtype=torch.int64) if start else None
    for x in trial.normal(2, 9, 5, D, dtype=dtype).split((4, 1), dim=2):
        trial.compare_gradients(rope, x, **tables, positions=positions, interleaved=interleaved)


def bad_position(trial: Trial) -> None:
    x, tables = trial.normal(1, 4, 2, 64, dtype=BF16), _tables(trial, 4, 16)
    expected = rope(x, **tables)
    expected[:, 1:3] = torch.nan
    require_equal(rope(x, **tables, positions=trial.tensor([[0, -1, 2**32 + 2, 3]], torch.int64)), expected)


def merging(trial: Trial, dtype: torch.dtype, parts: int, rows: tuple[int, ...], D: int = 40) -> None:
    outs = [trial.normal(*rows, 3, D, dtype=dtype) for _ in range(parts)]
    lses = [trial.normal(*rows[:-1], 3, rows[-1], dtype=FP32, scale=3) for _ in range(parts)]
    lses[0][..., 0], outs[0][..., 0, :, :] = -torch.inf, torch.nan
    for lse in lses:
        lse[..., 1] = -torch.inf
    trial.compare_gradients(merge_attention, outs, lses)


def merged_halves(trial: Trial) -> None:
    """Attention over two halves of the keys, merged, is attention over all of them, gradients too."""
    inputs, upstream = dense(trial, Tq=30, Tk=90), trial.normal(1, 30, 1, 128, dtype=BF16)

    def results(attend: Any, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))

    def in_halves(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        halves = [attention(q, *half, return_lse=True) for half in zip(k.split(50, 1), v.split(50, 1), strict=True)]
        return merge_attention(*zip(*halves, strict=True))[0]

    whole = (results(reference.attention, dtype) for dtype in (torch.float64, BF16))
    for n, (result, truth, baseline) in enumerate(zip(results(in_halves, BF16), *whole, strict=True)):
        trial.within(error_share(result, truth, baseline, 3 if n else 2))


CASES = Cases("attention")
CASES.add(rotation, dtype=BF16, D=64, R=32, start=100000)
CASES.add(rotation, dtype=FP16, D=64, R=64, interleaved=True)
CASES.add(rotation, dtype=FP32, D=25, R=10)
CASES.add(rotation, Scale.FULL, dtype=BF16, D=72, R=36, interleaved=True)
CASES.add(rotation, Scale.FULL, dtype=BF16, D=72, R=48)
CASES.add(bad_position)
CASES.add(merging, dtype=BF16, parts=2, rows=(2, 7))
CASES.add(merging, dtype=FP32, parts=19, rows=(5,))
CASES.add(merging, Scale.FULL, dtype=FP16, parts=3, rows=(5,), D=301)
CASES.add(merging, Scale.FULL, dtype=BF16, parts=5, rows=(1400,), D=64)
CASES.add(merging, Scale.FULL, dtype=BF16, parts=270, rows=(3,), D=20)
CASES.add(merged_halves)
