"""Attention's cases."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern.ops.attention import attention
from portakern.suite.accuracy import Mismatch, require_equal
from portakern.suite.case import Cases, Scale, Trial

BF16, FP16 = torch.bfloat16, torch.float16


def inputs(
    trial: Trial, dtype: torch.dtype = BF16, B: int = 1, Tq: int = 70, Tk: int = 0, H: int = 1, Hkv: int = 0,
    D: int = 128, Dv: int = 0,
) -> list[torch.Tensor]:  # fmt: skip
    shapes = ((B, Tq, H, D), (B, Tk or Tq, Hkv or H, D), (B, Tk or Tq, Hkv or H, Dv or D))
    return [trial.normal(*shape, dtype=dtype) for shape in shapes]


def random(trial: Trial, causal: bool | str = False, scale: float | None = None, **shape: Any) -> None:
    trial.compare(attention, *inputs(trial, **shape), causal=causal, scale=scale, return_lse=True)


def alignment(trial: Trial) -> None:
    """With equal scores and one-hot values, the output shows which keys a query sees."""
    q, k = (trial.tensor(torch.zeros(1, length, 1, 128), BF16) for length in (2, 5))
    v = trial.tensor(torch.eye(5, 128).view(1, 5, 1, 128), BF16)
    for causal, seen in ((True, [1, 1, 1, 1, 0]), ("top_left", [1, 0, 0, 0, 0])):
        require_equal(attention(q, k, v, causal=causal)[0, 0, 0, :5] > 0, trial.tensor(seen, torch.bool))


def queries_that_see_nothing(trial: Trial) -> None:
    out, lse = trial.compare(attention, *inputs(trial, Tq=5, Tk=2), causal=True, return_lse=True)
    if out[:, :3].any() or (lse[..., :3] != -torch.inf).any():
        raise Mismatch("a query that sees no key must give zeros and an lse of -inf")


def very_low_scores(trial: Trial, level: float) -> None:
    """All scores carry one huge offset, which must cancel exactly."""
    q, k, v = inputs(trial, Tq=20, Tk=150)
    q[..., 0], k[..., 0] = level**0.5, -(level**0.5)
    q[..., 1:] = 0
    out = attention(q, k, v, scale=1.0)
    q[..., 0] = 0
    require_equal(out, trial.compare(attention, q, k, v, scale=1.0))


def peaked_scores(trial: Trial) -> None:
    q, k, v = inputs(trial, Tq=40, Tk=300)
    trial.compare(attention, q * 8, k * 8, v, return_lse=True)


def views(trial: Trial, kind: str) -> None:
    fused = trial.normal(2, 40, 3, 2, 128, dtype=BF16)
    q, k, v = fused.unbind(2)
    if kind == "heads_first":
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    elif kind == "offset":
        q = fused.flatten()[1 : 1 + q.numel()].view(q.shape)
    elif kind == "strided":
        k = fused.flatten(2)[..., :512:2].unflatten(-1, (2, 128))
    elif kind == "broadcast":
        k, v = k[:1].expand_as(k), v[:, :1].expand_as(v)
    expected = attention(q.contiguous(), k.contiguous(), v.contiguous(), causal=True)
    require_equal(trial.compare(attention, q, k, v, causal=True), expected)


def empty(trial: Trial) -> None:
    for batch, queries, keys, heads in ((0, 3, 3, 1), (1, 0, 3, 1), (1, 3, 0, 1), (1, 3, 3, 0)):
        q, k = (trial.normal(batch, length, heads, 128, dtype=BF16) for length in (queries, keys))
        trial.compare(attention, q, k, k, return_lse=True)


def repeatable(trial: Trial, **shape: Any) -> None:
    """A race shows as bits that change."""
    q, k, v = inputs(trial, **shape)
    first = attention(q, k, v, causal=True)
    for _ in range(20):
        require_equal(attention(q, k, v, causal=True), first)


def beyond_32_bits(trial: Trial) -> None:
    q, k, v = inputs(trial, Tq=256, H=8, Hkv=1)
    many = q.expand(2**31 // q.numel() + 1, -1, -1, -1).contiguous()
    out = attention(many, k.expand(len(many), -1, -1, -1), v.expand(len(many), -1, -1, -1))
    require_equal(out[-1:], trial.compare(attention, q, k, v))


CASES = Cases("attention")
CASES.add(random, dtype=BF16, D=128, Tq=130, Tk=400, causal=True)
CASES.add(random, dtype=FP16, D=64, B=2, Tq=200, H=4, Hkv=2, causal=True)
CASES.add(random, dtype=FP16, D=64, Tq=65, Tk=515)
CASES.add(random, dtype=BF16, D=128, Tq=300, Tk=100, causal=True)
CASES.add(random, dtype=BF16, D=128, Tq=140, Tk=200, causal="top_left", scale=0.2)
CASES.add(random, dtype=FP16, D=64, Tq=20, Tk=140, causal=True, scale=-0.1)
CASES.add(random, dtype=FP16, D=64, Tq=20, causal=True, scale=0.0)
for _length in (1, 63, 65):
    CASES.add(random, Tq=_length, H=2, Hkv=1, causal=True)
for _size, _value_size in ((72, 72), (80, 96), (100, 3)):
    CASES.add(random, D=_size, Dv=_value_size, Tq=40)
CASES.add(random, dtype=FP16, D=40)
CASES.add(alignment)
CASES.add(queries_that_see_nothing)
CASES.add(very_low_scores, level=1e5)
CASES.add(very_low_scores, level=1e30)
CASES.add(peaked_scores)
for _kind in ("fused", "heads_first", "offset", "strided", "broadcast"):
    CASES.add(views, kind=_kind)
CASES.add(empty)

for _dtype, _size, _causal in itertools.product((FP16, BF16), (64, 128), (False, True)):
    CASES.add(random, Scale.FULL, dtype=_dtype, D=_size, Tq=1023, causal=_causal)
    CASES.add(random, Scale.GPU, dtype=_dtype, D=_size, B=3, Tq=1500, Tk=2100, H=12, Hkv=4, causal=_causal)
CASES.add(random, Scale.GPU, dtype=FP16, D=64, B=700, Tq=17, H=100, causal=True)
CASES.add(repeatable, Scale.GPU, B=5, Tq=777, Tk=901, H=16, Hkv=4)
CASES.add(beyond_32_bits, Scale.GPU)
