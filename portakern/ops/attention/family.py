"""Attention's record."""

from __future__ import annotations

import itertools

import torch

from portakern.ops.attention import backward, cache_append, forward, rope, validation
from portakern.ops.attention.options import Extras, Options, Scales
from portakern.ops.attention.problem import Problem
from portakern.ops.family import HALVES, LENGTHS, Calls, Example, Family
from portakern.ops.plan import Plan

BF16, FP16 = HALVES
_CAUSAL = Options(right=0)
_HEADS = ((32, 8, 128), (12, 12, 64))  # of queries, of keys, and their size: Llama 3's and GPT-2's


def training(dtype: torch.dtype, D: int, B: int = 4, T: int = 4096, H: int = 8, Hkv: int = 2) -> Calls:
    def call(plan: Plan) -> None:
        q, k = (plan.empty((B, T, heads, D), dtype) for heads in (H, Hkv))
        out, lse, residual = forward.attend(plan, q, k, k, Extras(), _CAUSAL)
        if D <= validation.LARGEST_BACKWARD_HEAD:
            backward.gradients(plan, backward.Saved(q, k, k, out, lse, residual, out, None), Extras(), _CAUSAL, False)

    return call


def _paged_step(plan: Plan) -> None:
    q, new, pages = (plan.empty(shape, BF16) for shape in ((1, 1, 8, 128), (1, 1, 2, 128), (256, 16, 2, 128)))
    table, angles = plan.empty((1, 256), torch.int32), plan.empty((4096, 64), torch.float32)
    q = rope.rotated(plan, q, angles, angles, None, interleaved=False, back=False)
    lengths = plan.empty((1,), torch.int32)
    cache_append.append(plan, pages, pages, new, new, table[:, 0], table, angles, angles, False, lengths)
    forward.attend(plan, q, pages, pages, Extras(kv_lens=lengths, block_table=table), _CAUSAL)


def _quantized_step(plan: Plan) -> None:
    q = plan.empty((1, 32, 2, 128), BF16)
    cache, lengths = plan.empty((1, 4096, 2, 128), torch.int8), plan.empty((1,), torch.int32)
    scales = Scales(*[plan.empty((1, 4096, 2), torch.float32)] * 2)
    cache_append.append(plan, cache, cache, q, q, lengths, None, None, None, True, None, *scales)
    forward.attend(plan, q, cache, cache, Extras(kv_lens=lengths), _CAUSAL, scales)


def _latent_step(plan: Plan) -> None:
    q, cache = plan.empty((1, 1, 16, 576), BF16), plan.empty((1, 4096, 1, 576), BF16)
    problem = Problem(q, cache, cache[..., :512], Extras(), _CAUSAL, values_in_keys=True)
    plan.launch(forward.Choice(problem, plan.site.target, plan.site.device.multiprocessors).kernel())


def _usual_calls(plan: Plan) -> None:
    for dtype, (H, Hkv, D), B, T in itertools.product(HALVES, _HEADS, (1, 8), LENGTHS):
        k = plan.empty((B, T, Hkv, D), dtype)
        forward.attend(plan, plan.empty((B, 1, H, D), dtype), k, k, Extras(), _CAUSAL)
        training(dtype, D, B, T, H, Hkv)(plan)


FAMILY = Family(
    "attention",
    {
        "fp16 D=64": Example("attention_forward", training(FP16, 64), FP16),
        "backward fp16 D=64": Example("attention_backward", training(FP16, 64), FP16),
        "bf16 D=128": Example("attention_forward", training(BF16, 128), BF16),
        "backward bf16 D=128": Example("attention_backward", training(BF16, 128), BF16),
        "paged decode bf16 D=128": Example("attention_forward", _paged_step, BF16),
        "int8 cache": Example("attention_forward", _quantized_step, BF16),
        "latent decode": Example("attention_forward", _latent_step, BF16),
        "merge of split keys": Example("attention_merge", _paged_step),
        "bf16 rope": Example("attention_rope", _paged_step),
        "bf16 cache append": Example("attention_cache_append", _paged_step),
        "int8 cache append": Example("attention_quantized_append", _quantized_step),
    },
    _usual_calls,
    suite=[f"portakern.suite.{name}" for name in ("attention", "attention_gradients", "attention_parts", "kvcache")],
    bench=["portakern.tools.bench.attention", "portakern.tools.bench.caches"],
)
