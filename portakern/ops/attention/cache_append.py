"""Writes new keys and values into a cache: the one op that changes its inputs."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.op import Op
from portakern.ops.plan import Plan


def cache_append(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor,
    pages: torch.Tensor | None = None,
    cos: torch.Tensor | None = None,
    sin: torch.Tensor | None = None,
    interleaved: bool = False,
    ends: torch.Tensor | None = None,
) -> None:
    """Token t of sequence b goes to position lengths[b] + t.

    A token that has no room is not written. Its sequence's length is then past the capacity, so attention gives NaN.

    Args:
        k_cache, v_cache: [pages, page_size, Hkv, D]. Without `pages`, sequence b has page b alone.
        k, v: [B, T, Hkv, D].
        lengths: [B].
        pages: [B, max_pages].
        cos, sin: [P, R / 2]; keys are rotated by their positions, as in `pk.rope`.
        ends: as `lengths`; gets the new lengths.
    """
    _op.call(k_cache, v_cache, k, v, lengths, pages, cos, sin, bool(interleaved), ends)


def _check(k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any, *_: Any) -> None:
    """The index tensors and the rotary tables were checked under their callers' names."""
    for name, cache, new in (("k", k_cache, k), ("v", v_cache, v)):
        checks.tensor(name, new, (cache.dtype,))
        checks.rank(name, new, ("B", "T", "Hkv", "D"))
        wanted = (lengths.shape[0], k.shape[1], *cache.shape[2:])
        if tuple(new.shape) != wanted:
            raise ValueError(f"{name} must have shape [B, T, Hkv, D]={list(wanted)}, got {list(new.shape)}")
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name}_cache is written to, so it must not be expanded; got strides {cache.stride()}")
        checks.length(f"{name}'s Hkv x D", new.shape[2] * new.shape[3])
    checks.length("k's B x T", k.shape[0] * k.shape[1])
    checks.same_device(k_cache=k_cache, v_cache=v_cache, k=k, v=v, lengths=lengths, pages=pages, cos=cos, sin=sin)


def append(
    plan: Plan, k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any,
    interleaved: bool, ends: Any,
) -> None:  # fmt: skip
    kernel = templates.kernel(
        "attention/cache_append", element=k.dtype, angle=k.dtype if cos is None else cos.dtype, length=lengths.dtype,
        page=torch.int32 if pages is None else pages.dtype, interleaved=interleaved or cos is None,
    )  # fmt: skip
    plan.call(lambda *caches: torch.autograd.graph.increment_version(caches), k_cache, v_cache)
    plan.launch(
        kernel, k_cache=k_cache, v_cache=v_cache, k=k, v=v, lengths=lengths, pages=pages, cos=cos, sin=sin, ends=ends,
        grid=k.shape[0] * max(k.shape[1], 1),
    )  # fmt: skip


def _check_values(
    k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any, *_: Any
) -> None:
    """Raises where the kernel would drop a token or write NaN."""
    tokens, page_size = k.shape[1], k_cache.shape[1]
    capacity = page_size * (1 if pages is None else pages.shape[1])
    checks.values_within("cache_seqlens", lengths, 0, (capacity if cos is None else min(capacity, len(cos))) - tokens)
    if pages is not None:
        starts = torch.arange(pages.shape[1], device=k.device) * page_size
        written = (starts < lengths[:, None] + tokens) & (starts + page_size > lengths[:, None])
        checks.values_within("block_table", pages * written, 0, len(k_cache) - 1)


_op = Op(
    "cache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? pages, "
    "Tensor? cos, Tensor? sin, bool interleaved, Tensor(c!)? ends=None) -> ()",
    append,
    lambda *arguments: None,
    check=_check,
    check_values=_check_values,
)
