"""Attention's options, forward and backward."""

from __future__ import annotations

import contextlib
import itertools
import random as pseudorandom
from collections.abc import Iterator
from typing import Any

import torch

from portakern import reference
from portakern.ops.attention import attention
from portakern.runtime import torch_internals
from portakern.suite.accuracy import Mismatch, error_share, require_equal
from portakern.suite.attention_inputs import BF16, FP16, FP32, dense, problem
from portakern.suite.case import Cases, Scale, Trial


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch_internals.set_deterministic(enabled, warn_only=True)
    try:
        yield
    finally:
        torch_internals.set_deterministic(before[0], warn_only=before[1])


def gradients(trial: Trial, repeatable: bool = False, return_lse: bool = False, **description: Any) -> Any:
    tensors, options = problem(trial, **description)
    learnt = [name for name in ("mask", "sinks") if name in options and options[name].is_floating_point()]
    with deterministic(repeatable):
        return trial.compare_gradients(attention, *tensors, wrt=learnt, return_lse=return_lse, **options)


def _require_zero(what: str, *tensors: torch.Tensor) -> None:
    if any(tensor.any() for tensor in tensors):
        raise Mismatch(f"{what} must have a zero gradient")


def queries_before_the_keys(trial: Trial) -> None:
    _require_zero("a query that sees no key", gradients(trial, Tq=5, Tk=2, causal=True)[0][:, :3])


def row_all_hidden(trial: Trial) -> None:
    mask = trial.normal(40, 40, dtype=FP32) > 0
    mask[7] = False
    _require_zero("a hidden row", trial.compare_gradients(attention, *dense(trial, Tq=40), mask=mask)[0][:, 7])


def row_all_lowest(trial: Trial, dtype: torch.dtype) -> None:
    """The lowest finite number hides nothing: beside it, all the row's scores round to one value."""
    mask = trial.normal(40, 150, dtype=dtype)
    mask[7] = mask[9, :140] = torch.finfo(dtype).min
    trial.compare_gradients(attention, *dense(trial, dtype, Tq=40, Tk=150, D=64), wrt=["mask"], mask=mask)


def tail_past_the_offsets(trial: Trial) -> None:
    _require_zero("a row past the last offset", *(x[8:] for x in gradients(trial, packed=(3, 0, 5), causal=True)))


def lone_key_on_the_device(trial: Trial) -> None:
    """The only key's weight is one whatever its score, though only `kv_lens` says that it is the only one."""
    dq, dk, _ = gradients(trial, Tq=40, D=64, kv_lens=(1, 30))[:3]
    _require_zero("a query or a key beside a lone key", dq[0], dk[0])


def lone_keys(trial: Trial, **description: Any) -> None:
    _require_zero("a query or a key beside a lone key", *gradients(trial, D=64, **description)[:2])


def same_mask_for_all_keys(trial: Trial) -> None:
    """It moves the lse and no weight. Query 7 sees nothing."""
    inputs, mask = dense(trial, FP32, Tq=40, Tk=150, D=64), trial.normal(40, 1, dtype=FP32)
    mask[7] = -torch.inf
    _require_zero("such a mask", trial.compare_gradients(attention, *inputs, wrt=["mask"], mask=mask)[3])
    trial.compare_gradients(attention, *inputs, wrt=["mask"], mask=mask, return_lse=True)


def same_key_for_all_tokens(trial: Trial) -> None:
    """A query then moves the lse and a sink's weight, and no other."""
    q, k, v = dense(trial, FP16, Tq=40, Tk=2, D=64)
    inputs = (q, k[:, :1].expand_as(k), v)
    _require_zero("a query beside equal keys", trial.compare_gradients(attention, *inputs)[0])
    trial.compare_gradients(attention, *inputs, return_lse=True)
    trial.compare_gradients(attention, *inputs, sinks=trial.normal(q.shape[2], dtype=FP32))


def fused_projection(trial: Trial) -> None:
    """Slices of one tensor, and a gradient that is an expanded scalar."""
    fused = trial.normal(2, 40, 3, 1, 128, dtype=BF16).requires_grad_()
    apart = [x.detach().contiguous().requires_grad_() for x in fused.unbind(2)]
    attention(*fused.unbind(2), causal=True).sum().backward()
    out = attention(*apart, causal=True)
    expected = torch.autograd.grad(out, apart, torch.ones_like(out))
    for ours, contiguous in zip(fused.grad.unbind(2), expected, strict=True):  # type: ignore[union-attr]
        trial.within(error_share(ours, contiguous.double(), contiguous))


def empty_gradients(trial: Trial) -> None:
    for B, Tq, Tk, H, Dv in (
        (0, 3, 3, 1, 128),
        (1, 0, 3, 1, 128),
        (1, 3, 0, 1, 128),
        (1, 3, 3, 0, 128),
        (1, 3, 3, 1, 0),
    ):
        shapes = ((B, Tq, H, 128), (B, Tk, 1, 128), (B, Tk, 1, Dv))
        leaves = [trial.normal(*shape, dtype=BF16).requires_grad_() for shape in shapes]
        _require_zero("an empty problem", *torch.autograd.grad(attention(*leaves).sum(), leaves))


def repeatable_bits(trial: Trial, times: int, **description: Any) -> None:
    leaves, options = problem(trial, **description)
    upstream = trial.normal(*leaves[0].shape, dtype=BF16)
    with deterministic():
        out = attention(*(x.requires_grad_() for x in leaves), **options)
        runs = [torch.autograd.grad(out, leaves, upstream, retain_graph=True) for _ in range(times)]
    for run in runs[1:]:
        for ours, first in zip(run, runs[0], strict=True):
            require_equal(ours, first)


def long_sequence(trial: Trial, T: int = 131072, tail: int = 192) -> None:
    """With a gradient on the last queries alone, the reference needs only those rows."""
    q, k, v = (x.requires_grad_() for x in dense(trial, Tq=T, H=2, Hkv=1))
    upstream = torch.zeros_like(q)
    upstream[:, -tail:] = trial.normal(1, tail, 2, 128, dtype=BF16)
    out = attention(q, k, v, causal=True)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), upstream)
    _require_zero("a query whose output has none", dq[:, :-tail])
    ours = (out[:, -tail:].detach(), dq[:, -tail:], dk, dv)
    expected = (reference_results((q[:, -tail:], k, v), upstream[:, -tail:], dtype) for dtype in (torch.float64, BF16))
    for n, (result, truth, baseline) in enumerate(zip(ours, *expected, strict=True)):
        trial.within(error_share(result, truth, baseline, 3 if n else 2))


def reference_results(inputs: Any, upstream: torch.Tensor, dtype: torch.dtype, causal: bool = True) -> tuple[Any, ...]:
    """The twin's output and its three gradients, worked out in that dtype."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = reference.attention(*leaves, causal=causal)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))


def combination(seed: int, longest: int) -> dict[str, Any]:
    """A seeded draw from all the options that go together."""
    draw = pseudorandom.Random(seed)
    kv_heads, size = draw.choice((1, 2)), draw.choice((32, 64, 80, 128, 192, 256))
    chosen: dict[str, Any] = {"dtype": draw.choice((BF16, BF16, FP16, FP32)), "D": size, "Hkv": kv_heads}
    chosen["H"] = kv_heads * draw.choice((1, 2, 3))
    lengths = [tuple(draw.randint(2, longest) for _ in range(3)) for _ in range(2)]
    if draw.random() < 0.35:
        chosen.update(packed=lengths[0], packed_keys=draw.choice(lengths))
    else:
        chosen.update(Tq=lengths[0][0], Tk=max(lengths[1]))
        chosen.update(draw.choice(({"B": 2}, {"kv_lens": lengths[1]}, {"mask": "bool:BQK"}, {"mask": "float:HQK"})))
    window = (draw.randint(1, longest // 2), draw.randint(0, 40))
    for name, value in (
        ("causal", draw.choice((True, "top_left"))), ("window", window), ("softcap", 3.0), ("sinks", True),
        ("alibi", True), ("dropout_p", 0.2), ("return_lse", True), ("repeatable", True), ("Dv", 48),
    ):  # fmt: skip
        if draw.random() < 0.4:
            chosen[name] = value
    return chosen


CASES = Cases("attention")
CASES.add(gradients, Tq=200, H=2, Hkv=1, causal=True)
CASES.add(gradients, dtype=FP16, D=64, B=2, Tq=130, Tk=270, return_lse=True)
CASES.add(gradients, Tq=150, Tk=260, H=2, Hkv=1, causal=True, repeatable=True)
# A sink's gradient is one number for each head, and the baseline's error means little over fewer of them.
CASES.add(gradients, Tq=300, H=6, D=40, window=(70, 20), sinks=True, return_lse=True)
CASES.add(gradients, Tq=150, Tk=400, H=2, Hkv=1, D=64, mask="bool:HQK", causal=True)
CASES.add(gradients, Scale.FULL, B=2, Tq=420, H=2, Hkv=1, D=64, spans=270, index=torch.int64)
CASES.add(gradients, Scale.FULL, B=2, Tq=300, H=2, D=64, spans=140, mask="bool:BK", causal=True, repeatable=True)
CASES.add(gradients, Scale.FULL, B=2, Tq=40, Tk=200, H=2, Hkv=1, D=64, spans=150, mask="float:HQK", kv_lens=(200, 90))
CASES.add(gradients, B=2, Tq=140, Tk=270, D=64, mask="float:QK", softcap=2.0, dtype=FP16)
CASES.add(gradients, Tq=100, Tk=140, H=2, D=64, alibi=True, dropout_p=0.3, kv_lens=(140, 70), causal="top_left")
CASES.add(gradients, packed=(130, 0, 1, 70), packed_keys=(150, 3, 0, 260), H=2, Hkv=1, causal=True, index=torch.int64)
CASES.add(gradients, dtype=FP32, D=64, Tq=70, causal=True)
CASES.add(gradients, D=192, Dv=128, Tq=70, causal=True)
for _length in (1, 63, 65):
    CASES.add(gradients, Tq=_length, causal=True)
CASES.add(queries_before_the_keys)
CASES.add(row_all_hidden)
CASES.add(row_all_lowest, dtype=BF16)
CASES.add(tail_past_the_offsets)
CASES.add(lone_key_on_the_device)
CASES.add(fused_projection)
CASES.add(empty_gradients)
for _seed in range(24):
    CASES.add(gradients, Scale.QUICK if _seed < 2 else Scale.FULL, **combination(_seed, 150 if _seed < 2 else 300))

CASES.add(row_all_lowest, Scale.FULL, dtype=FP32)
CASES.add(lone_keys, Scale.FULL, Tq=40, Tk=1)
CASES.add(lone_keys, Scale.FULL, Tq=1, Tk=40, causal="top_left")
CASES.add(lone_keys, Scale.FULL, Tq=1, Tk=40, window=(0, None))
CASES.add(same_mask_for_all_keys, Scale.FULL)
CASES.add(gradients, Scale.FULL, Tq=100, Tk=200, H=2, D=32, mask="float:H", sinks=True, dtype=FP32)
CASES.add(gradients, B=2, Tq=70, Tk=40, H=2, D=32, mask="float:K", dtype=FP32)
CASES.add(gradients, Scale.FULL, B=2, Tq=2048, Tk=24, H=4, D=32, mask="float:K", dtype=FP32)
CASES.add(same_key_for_all_tokens, Scale.FULL)
CASES.add(lone_keys, Scale.FULL, Tq=140, window=(0, 0))
CASES.add(lone_keys, Scale.FULL, packed=(70, 1, 9), window=(0, 0))
CASES.add(gradients, Scale.FULL, dtype=FP32, D=256, Tq=70, causal=True)
CASES.add(gradients, Scale.FULL, D=512, Tq=40, H=2, Hkv=1, causal=True)
CASES.add(gradients, Scale.FULL, D=300, Dv=100, packed=(20, 70), dtype=FP16)
CASES.add(gradients, Scale.FULL, D=500, Dv=512, Tq=20, Tk=70, dtype=FP32)
CASES.add(gradients, Scale.FULL, D=64, Dv=256, Tq=70)
CASES.add(gradients, Scale.FULL, D=256, Tq=100, Tk=140, mask="bool:HQK", dropout_p=0.2, repeatable=True)
CASES.add(gradients, Scale.FULL, Tq=140, Tk=264, H=2, Hkv=1, mask="float:HQK", kv_lens=(264, 100), causal=True)
CASES.add(gradients, Scale.FULL, Tq=1023, causal=True)
CASES.add(gradients, Scale.FULL, Tq=40, dropout_p=1.0)
CASES.add(gradients, Scale.FULL, Tq=140, Tk=300, B=2, H=2, mask="float:BK", repeatable=True)
for _size in (72, 80, 96):
    CASES.add(gradients, Scale.FULL, D=_size, causal=True)
for _size, _causal in itertools.product((64, 128), (False, True)):
    CASES.add(gradients, Scale.GPU, D=_size, B=3, Tq=1500, Tk=2100, H=12, Hkv=6, causal=_causal)
CASES.add(gradients, Scale.GPU, packed=(2000, 1, 0, 333, 128, 900, 77), H=16, Hkv=8, causal=True)
for _options in (
    {"D": 192, "Dv": 128},
    {"D": 512},
    {"dropout_p": 0.1},
    {"mask": "float:HQK"},
    {"dtype": FP32, "D": 64},
    {"dtype": FP32, "D": 128, "dropout_p": 0.1},
    {"D": 256, "mask": "float:HQK"},
):
    CASES.add(gradients, Scale.GPU, B=2, Tq=1100, Tk=1304, H=12, Hkv=6, causal=True, **_options)
CASES.add(repeatable_bits, Scale.GPU, times=10, B=5, Tq=777, Tk=901, H=16, Hkv=8, causal=True)
CASES.add(long_sequence, Scale.GPU)
