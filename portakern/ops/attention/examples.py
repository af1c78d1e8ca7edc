"""The kernels that attention's usual calls compile, for building them without a device."""

from __future__ import annotations

import torch

from portakern.kernel import Kernel
from portakern.ops import cache_append, merge, rope
from portakern.ops.attention import backward, forward
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem
from portakern.targets import Target

_MULTIPROCESSORS = 100


def _problem(dtype: torch.dtype, head_size: int, queries: int = 4096, paged: bool = False) -> Problem:
    q = torch.empty(1 if paged else 4, queries, 8, head_size, dtype=dtype, device="meta")
    k = torch.empty(256 if paged else 4, 16 if paged else 4096, 2, head_size, dtype=dtype, device="meta")
    table = torch.empty(1, 256, dtype=torch.int32, device="meta")
    return Problem(q, k, k, Extras(kv_lens=table[:, 0], block_table=table) if paged else Extras(), Options(right=0))


def default_kernels(target: Target) -> dict[str, Kernel]:
    kernels = {}
    for label, problem in (("fp16 D=64", _problem(torch.float16, 64)), ("bf16 D=128", _problem(torch.bfloat16, 128))):
        kernels[label] = forward.Choice(problem, target, _MULTIPROCESSORS).kernel()
        kernels[f"backward {label}"] = backward.Kernels(problem, target, _MULTIPROCESSORS).main()
    decode = _problem(torch.bfloat16, 128, queries=1, paged=True)
    return {
        **kernels,
        "paged decode bf16 D=128": forward.Choice(decode, target, _MULTIPROCESSORS).kernel(),
        "merge of split keys": merge.kernel_for_splits(torch.bfloat16),
        "bf16 rope": rope.kernel(torch.bfloat16, torch.float32, torch.int32, interleaved=False, width=8),
        "bf16 cache append": cache_append.kernel(torch.bfloat16, torch.float32, interleaved=False),
    }
