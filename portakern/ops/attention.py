"""Fused attention."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from portakern import arguments, arrays, dispatch, settings
from portakern.kernel import Kernel
from portakern.ops import checks, plans, registry
from portakern.targets import Target

_LARGEST_HEAD = 128

_plans = plans.Plans()


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: Any = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Any = None,
    block_table: Any = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale q kᵀ) v, without ever storing the scores.

    Args:
        q: [B, Tq, H, D].
        k: [B, Tk, Hkv, D], where Hkv divides H.
        v: [B, Tk, Hkv, Dv].
        causal: True or "bottom_right" puts query i at key position i + Tk - Tq; "top_left" puts it at i.
        scale: D ** -0.5 by default.
        return_lse: also return each query's log-sum-exp, fp32 [B, H, Tq].

    Returns:
        [B, Tq, H, Dv]. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    options = {
        "window": window, "mask": mask, "softcap": softcap or None, "sinks": sinks, "alibi_slopes": alibi_slopes,
        "dropout_p": dropout_p or None, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k, "kv_lens": kv_lens, "block_table": block_table,
    }  # fmt: skip
    checks.not_implemented("attention", **{name: value is not None for name, value in options.items()})
    if any(arrays.is_array(x) for x in (q, k, v) if not isinstance(x, torch.Tensor)):
        return arrays.call_with_tensors(attention, q=q, k=k, v=v, causal=causal, scale=scale, return_lse=return_lse)
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ValueError(f"causal must be False, True, 'bottom_right' or 'top_left', got {causal!r}")
    if scale is not None and not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")

    alignment = causal if isinstance(causal, str) else "bottom_right" if causal else "none"
    if registry.is_direct(q, k, v):
        out, lse = _run(q, k, v, alignment, scale)
    else:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            checks.tensor(name, tensor, checks.FLOATS)
        if lower := registry.autocast_dtype(q):
            q, k, v = q.to(lower), k.to(lower), v.to(lower)
        _check(q, k, v)
        out, lse = _op(q, k, v, alignment, scale)
    return (out, lse) if return_lse else out


@dataclass(frozen=True)
class Tiles:
    head_size: int
    queries: int
    keys: int
    waves: int
    stages: int
    query_stages: int = 1
    resident: int = 1

    @property
    def shared_bytes(self) -> int:
        rows = self.query_stages * self.queries + 2 * self.stages * self.keys
        return plans.pipeline_bytes(rows * self.head_size * 2, self.waves)


def _tilings(target: Target, head_size: int) -> Iterator[Tiles]:
    """The best first."""
    if target.asynchronous_products:
        yield Tiles(head_size, 128, 128, waves=8, stages=2, query_stages=2)
        yield Tiles(head_size, 128, 64, waves=8, stages=2)
        yield Tiles(head_size, 64, 32, waves=4, stages=1)
    stages = 1 if target.prefetches_in_registers else 2
    # Two blocks of rows to a wave halve the reads of shared memory, where their sums fit in its registers.
    roomy = not target.bulky_operands and head_size * 32 // target.wave_size <= 64
    for queries in (128, 64) if roomy else (64,):
        for keys in (32,) if target.bulky_operands else (64, 32):
            yield Tiles(head_size, queries, keys, waves=4, stages=stages)
    yield Tiles(head_size, 64, 32, waves=4, stages=1)


def choose_tiles(target: Target, head_size: int) -> Tiles:
    return plans.first_that_fits(_tilings(target, plans.round_up(head_size, 64)), target)


def kernel(tiles: Tiles, dtype: torch.dtype, scale_first: bool = False) -> Kernel:
    return plans.kernel("attention", element=dtype, scale_first=scale_first, **vars(tiles))


def default_kernels(target: Target) -> dict[str, Kernel]:
    return {
        "fp16 D=64": kernel(choose_tiles(target, 64), torch.float16),
        "bf16 D=128": kernel(choose_tiles(target, 128), torch.bfloat16),
    }


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    checks.tensor("q", q, checks.FLOATS)
    checks.rank("q", q, ("B", "Tq", "H", "D"))
    for name, tensor, last in (("k", k, "D"), ("v", v, "Dv")):
        checks.tensor(name, tensor, (q.dtype,))
        checks.rank(name, tensor, ("B", "Tk", "Hkv", last))
    checks.same_device(q=q, k=k, v=v)
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have q's B={q.shape[0]} and D={q.shape[3]}, got shape {list(k.shape)}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's [B, Tk, Hkv]={list(k.shape[:3])}, got shape {list(v.shape)}")
    if q.shape[2] != 0 and (k.shape[2] == 0 or q.shape[2] % k.shape[2] != 0):
        raise ValueError(f"k's heads must divide q's {q.shape[2]}, got {k.shape[2]}; the layout is [B, T, H, D]")
    if q.shape[3] == 0:
        raise ValueError("q's head size must be at least 1, got 0")
    checks.length("q's and k's lengths together", q.shape[1] + k.shape[1])
    checks.not_implemented(
        "attention",
        float32=q.dtype == torch.float32,
        **{"head sizes over 128": max(q.shape[3], v.shape[3]) > _LARGEST_HEAD},
    )


def _run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: str, scale: float | None) -> Any:
    key = (settings.current(), plans.layout_of(q), plans.layout_of(k), plans.layout_of(v), causal, scale)
    return (_plans.get(key) or _plans.add(key, _plan(q, k, v, causal, scale)))(q, k, v)


def _plan(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: str, scale: float | None) -> plans.Plan:
    _check(q, k, v)
    site, dtype = dispatch.site_of(q.device), q.dtype
    (batch, queries, heads, head_size), (_, keys, kv_heads, value_size) = q.shape, v.shape
    scale = head_size**-0.5 if scale is None else float(scale)
    by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    repacks = not all(map(arguments.is_source, by_head))

    def results() -> tuple[torch.Tensor, torch.Tensor]:
        out = site.empty((batch, queries, heads, value_size), dtype=dtype)
        return out, site.empty((batch, heads, queries), dtype=torch.float32)

    out, lse = results()
    tiles = choose_tiles(site.target, max(head_size, value_size))
    diagonal = {"none": keys, "bottom_right": keys - queries, "top_left": 0}[causal]
    kv_head_bytes = max(keys * (head_size + value_size) * dtype.itemsize, 1)
    section = max(site.device.cache_bytes // 2 // kv_head_bytes, 1) * (heads // max(kv_heads, 1))
    launch = kernel(tiles, dtype, scale_first=not scale > 1e-30).prepare(
        *map(plans.as_source, by_head), out.transpose(1, 2), lse, scale, diagonal, min(section, batch * heads),
        batch * heads * plans.ceil_div(queries, tiles.queries),
    )  # fmt: skip

    def plan(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = results()
        launch(*([plans.as_source(x.transpose(1, 2)) for x in inputs] if repacks else inputs), out, lse)
        return out, lse

    return plan


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: str, scale: float | None) -> Any:
    batch, queries, heads, _ = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3])), q.new_empty((batch, heads, queries), dtype=torch.float32)


_op = registry.register(
    "attention(Tensor q, Tensor k, Tensor v, str causal, float? scale) -> (Tensor, Tensor)", _run, _fake
)
