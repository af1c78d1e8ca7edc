"""Attention's cases."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern.ops.attention import attention, scaled_dot_product_attention
from portakern.suite.accuracy import Mismatch, require_equal
from portakern.suite.attention_inputs import BF16, FP16, FP32, dense, problem
from portakern.suite.case import Cases, Scale, Trial


def random(trial: Trial, **description: Any) -> None:
    tensors, options = problem(trial, **description)
    trial.compare(attention, *tensors, **options, return_lse=True)


def alignment(trial: Trial) -> None:
    """With equal scores and one-hot values, the output shows which keys a query sees."""
    q, k = (trial.tensor(torch.zeros(1, length, 1, 128), BF16) for length in (2, 5))
    v = trial.tensor(torch.eye(5, 128).view(1, 5, 1, 128), BF16)
    for causal, seen in ((True, [1, 1, 1, 1, 0]), ("top_left", [1, 0, 0, 0, 0])):
        require_equal(attention(q, k, v, causal=causal)[0, 0, 0, :5] > 0, trial.tensor(seen, torch.bool))


def torch_alignment(trial: Trial) -> None:
    q, k, v = (x.transpose(1, 2) for x in dense(trial, Tq=2, Tk=5))
    require_equal(trial.compare(scaled_dot_product_attention, q, k, v, is_causal=True)[:, :, 0], v[:, :, 0])


def leading_keys_hidden(trial: Trial) -> None:
    """One query sees every key, so that the others' hidden tiles are not skipped."""
    mask = torch.arange(400, device=trial.device).expand(20, -1) >= 300
    mask[3] = True
    trial.compare(attention, *dense(trial, Tq=20, Tk=400), mask=mask, return_lse=True)


def wrong_indices(trial: Trial) -> None:
    """A bad page or a length past the capacity spoils its own sequence alone, and offsets never lead outside."""
    (q, k, v), options = problem(trial, Tq=1, H=4, Hkv=1, kv_lens=(40, 40, 40), page=16, index=torch.int64)
    expected = attention(q, k, v, **options)
    options["block_table"][0, 1], options["block_table"][2, 0], expected[::2] = 2**32, -1, torch.nan
    require_equal(attention(q, k, v, **options), expected)

    q, k, v = dense(trial, B=4, Tq=3, Tk=40)
    wild, tame = (trial.tensor(lengths, torch.int32) for lengths in ([-5, 40, 41, 2**31 - 1], [0, 40, 40, 40]))
    expected = trial.compare(attention, q, k, v, kv_lens=tame)
    expected[2:] = torch.nan
    require_equal(trial.compare(attention, q, k, v, kv_lens=wild), expected)
    offsets = trial.tensor([0, 2**31 - 1, -7, 2, 1], torch.int32)
    attention(q[0], k[0], v[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets.flip(0))
    trial.check_guards()


def freed_pages(trial: Trial) -> None:
    """Pages wholly before the window are unused."""
    (q, k, v), options = problem(trial, Tq=1, H=4, Hkv=1, kv_lens=(200,), page=16, window=(50, 0))
    expected = trial.compare(attention, q, k, v, **options)
    v[options["block_table"][0, :9]] = torch.nan
    options["block_table"][0, :4] = -1
    require_equal(attention(q, k, v, **options), expected)


def queries_that_see_nothing(trial: Trial) -> None:
    out, lse = trial.compare(attention, *dense(trial, Tq=5, Tk=2), causal=True, return_lse=True)
    if out[:, :3].any() or (lse[..., :3] != -torch.inf).any():
        raise Mismatch("a query that sees no key must give zeros and an lse of -inf")


def very_low_scores(trial: Trial, level: float) -> None:
    """All scores carry one huge offset, which must cancel exactly."""
    q, k, v = dense(trial, Tq=20, Tk=150)
    q[..., 0], k[..., 0] = level**0.5, -(level**0.5)
    q[..., 1:] = k[..., 1:] = 0  # on RDNA 3, even the signs of zero products would set the scores apart
    out = attention(q, k, v, scale=1.0)
    q[..., 0] = 0
    require_equal(out, trial.compare(attention, q, k, v, scale=1.0))


def peaked_scores(trial: Trial) -> None:
    q, k, v = dense(trial, Tq=40, Tk=300)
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
    q, k, v = dense(trial, **shape)
    first = attention(q, k, v, causal=True)
    for _ in range(20):
        require_equal(attention(q, k, v, causal=True), first)


def beyond_32_bits(trial: Trial) -> None:
    q, k, v = dense(trial, Tq=256, H=8, Hkv=1)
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
CASES.add(torch_alignment)
CASES.add(leading_keys_hidden)
CASES.add(wrong_indices)
CASES.add(freed_pages)
CASES.add(random, D=512, Tq=20, Tk=50)
CASES.add(random, Scale.FULL, dtype=FP32, D=512, Dv=300, Tq=20, Tk=50)

# Decode and short steps: heads share a tile, and keys are split.
CASES.add(random, Tq=1, Tk=2100, H=4, Hkv=1)
CASES.add(random, Tq=5, Tk=2100, H=3, Hkv=1, causal=True, sinks=True, alibi=True, kv_lens=(1700,), dtype=FP16, D=64)
CASES.add(random, Tq=2, Tk=2100, H=2, Hkv=1, mask="float:HQK", D=64)
CASES.add(random, Tq=1, H=4, Hkv=1, kv_lens=(0, 1, 300, 128), page=16, index=torch.int64)
CASES.add(random, Tq=3, H=4, Hkv=2, kv_lens=(2000,), page=48, causal=True, window=(1500, 0), D=64)
CASES.add(random, packed=(1, 150, 0, 1), H=2, Hkv=1, kv_lens=(270, 200, 9, 17), page=256, causal=True)
CASES.add(random, Scale.FULL, packed=(200, 150), H=2, kv_lens=(270, 150), page=32, causal=True, dtype=FP32, D=40)
for _page in (0, 16, 256):
    CASES.add(random, Scale.GPU, Tq=1, Tk=9000, H=32, Hkv=8, kv_lens=(9000, 3, 4097), page=_page)
    CASES.add(random, Scale.GPU, Tq=4, Tk=700, H=28, Hkv=4, kv_lens=tuple(range(4, 700, 9)), page=_page, causal=True)

for _dtype, _size, _causal in itertools.product((FP16, BF16), (64, 128), (False, True)):
    CASES.add(random, Scale.FULL, dtype=_dtype, D=_size, Tq=1023, causal=_causal)
    CASES.add(random, Scale.GPU, dtype=_dtype, D=_size, B=3, Tq=1500, Tk=2100, H=12, Hkv=4, causal=_causal)
# Enough long rows of a small head for the tallest tiles, of which the first is the short one.
CASES.add(random, Scale.FULL, D=64, Tq=1030, Tk=300, H=2, Hkv=1, causal="top_left", window=(200, 0))
CASES.add(random, Scale.GPU, dtype=FP16, D=64, B=3, Tq=1100, Tk=1300, H=48, Hkv=12, causal=True, sinks=True)
CASES.add(random, Scale.GPU, D=40, packed=(2000, 192, 0, 1, 3500), H=32, Hkv=8, causal=True, window=(700, 0))
CASES.add(random, Scale.GPU, dtype=FP16, D=64, B=7, Tq=17, H=10000, causal=True)
for _size in (64, 128):  # a few more jobs than a large GPU has multiprocessors
    CASES.add(random, Scale.GPU, D=_size, B=21, Tq=1, Tk=1100, H=32, Hkv=8)
    CASES.add(random, Scale.GPU, D=_size, Tq=2, H=32, Hkv=8, kv_lens=tuple(range(2, 1100, 53)), page=16, causal=True)
CASES.add(random, Scale.GPU, Tq=1, Tk=70000, H=8, Hkv=1, D=64, kv_lens=(69001,), sinks=True)  # a hundred splits
CASES.add(random, Scale.GPU, D=72, B=8, Tq=729, H=16, Hkv=4, causal=True)
CASES.add(repeatable, Scale.GPU, B=5, Tq=777, Tk=901, H=16, Hkv=4)
CASES.add(beyond_32_bits, Scale.GPU)
