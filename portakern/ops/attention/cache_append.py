"""Writes new keys and values into a cache: the one op that changes its inputs."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops import checks, templates
from portakern.ops.attention import validation
from portakern.ops.attention.forward import as_bytes, has_values_in_keys
from portakern.ops.attention.options import Scales, as_scale
from portakern.ops.op import Op
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div
from portakern.runtime import arrays

_QUANTIZED_ROWS = 8  # heads' keys and values that a block takes
_MOST_BLOCKS_ACROSS = 1024


def append_to_cache(
    k_cache: Any, v_cache: Any, k: Any, v: Any, kv_lens: Any, *, block_table: Any = None, k_scale: Any = None,
    v_scale: Any = None,
) -> None:  # fmt: skip
    """Writes new tokens into a cache, after each sequence's first `kv_lens`, which stays as it is.

    A token that has no room is not written. Attention over the new length then gives NaN for that sequence.

    Args:
        k_cache, v_cache: [B, capacity, Hkv, D], or with `block_table` [pages, page_size, Hkv, D]. If v_cache is the
            view k_cache[..., :Dv], only k is written.
        k, v: [B, T, Hkv, D], in the cache's dtype. Into int8 or float8_e4m3fn they are floats, and are quantised.
        kv_lens: [B].
        block_table: [B, max_pages].
        k_scale, v_scale: fp32, for an 8-bit cache. One of shape k_cache.shape[:-1] is written. Any other must
            broadcast to that shape, and is read; values beyond its range become the largest.
    """
    given = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    if checks.has_arrays(*given.values(), k, v, kv_lens, block_table):
        for name, value in given.items():
            if arrays.is_array(value):
                is_written = name.endswith("cache") or tuple(value.shape) == tuple(k_cache.shape[:-1])
                arrays.to_tensor(name, value, written=is_written)  # raises if it would be a copy
        arrays.call_with_tensors(append_to_cache, **given, k=k, v=v, kv_lens=kv_lens, block_table=block_table)
        return
    k_scale, v_scale = as_scale("k_scale", k_scale, k_cache), as_scale("v_scale", v_scale, v_cache)
    # Not under no_grad(): torch cannot load an exported program that has such a block with no result.
    k_cache, v_cache, k, v, k_scale, v_scale = (
        x.detach() if getattr(x, "requires_grad", False) else x for x in (k_cache, v_cache, k, v, k_scale, v_scale)
    )
    _op.call(k_cache, v_cache, k, v, kv_lens, block_table, None, None, True, None, k_scale, v_scale)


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
    _op.call(k_cache, v_cache, k, v, lengths, pages, cos, sin, bool(interleaved), ends, None, None)


def _check(
    k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any, *rest: Any
) -> None:
    """The rotary tables were checked under their callers' names."""
    checks.tensor("k_cache", k_cache, (*checks.FLOATS, *checks.BYTES))
    checks.tensor("v_cache", v_cache, (k_cache.dtype,))
    checks.tensor("k", k, checks.FLOATS if k_cache.dtype in checks.BYTES else (k_cache.dtype,))
    _check_indices(lengths, pages)
    for name, cache, new in (("k", k_cache, k), ("v", v_cache, v)):
        checks.rank(f"{name}_cache", cache, ("B or pages", "capacity or page_size", "Hkv", "D"))
        checks.tensor(name, new, (k.dtype,))
        checks.rank(name, new, ("B", "T", "Hkv", "D"))
        wanted = (lengths.shape[0], k.shape[1], *cache.shape[2:])
        if tuple(new.shape) != wanted:
            raise ValueError(f"{name} must have shape [B, T, Hkv, D]={list(wanted)}, got {list(new.shape)}")
        _check_written(f"{name}_cache", cache)
        checks.length(f"{name}'s Hkv x D", new.shape[2] * new.shape[3])
    checks.length("k's B x T", k.shape[0] * k.shape[1])
    if pages is None and k_cache.shape[0] < k.shape[0]:
        raise ValueError(f"k_cache must have a row for each of {k.shape[0]} sequences, got {k_cache.shape[0]}")
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(f"v_cache must begin with k_cache's {list(k_cache.shape[:3])}, got {list(v_cache.shape)}")
    scales = Scales(*rest[-2:])
    validation.check_scales("k_cache", k_cache, scales)
    for name, scale in zip(Scales._fields, scales, strict=True):
        if scale is None and k_cache.dtype == torch.int8:
            raise ValueError(
                f"an int8 cache needs {name}: to have it worked out, give one of {list(k_cache.shape[:-1])}"
            )
        if _is_found(scale, k_cache):
            _check_written(name, scale)
    checks.same_device(
        k_cache=k_cache, v_cache=v_cache, k=k, v=v, kv_lens=lengths, block_table=pages, cos=cos, sin=sin,
        k_scale=scales.k_scale, v_scale=scales.v_scale,
    )  # fmt: skip


def _check_indices(lengths: Any, pages: Any) -> None:
    checks.tensor("kv_lens", lengths, checks.INDICES)
    checks.rank("kv_lens", lengths, ("B",))
    if pages is not None:
        checks.tensor("block_table", pages, checks.INDICES)
        checks.rank("block_table", pages, ("B", "max_pages"))
        if pages.shape[0] != lengths.shape[0]:
            raise ValueError(f"block_table must have a row for each of {lengths.shape[0]} sequences, got {len(pages)}")


def _check_written(name: str, tensor: Any) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is written to, so it must not be expanded; got strides {tensor.stride()}")


def _is_found(scale: Any, cache: torch.Tensor) -> bool:
    """Whether the scale is worked out and written."""
    return scale is not None and scale.shape == cache.shape[:-1]


def append(
    plan: Plan, k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any,
    interleaved: bool, ends: Any, k_scale: Any = None, v_scale: Any = None,
) -> None:  # fmt: skip
    if plan.is_front_of(v_cache, k_cache):
        if not has_values_in_keys(plan, k_cache, v_cache, Scales(k_scale, v_scale)):
            raise ValueError("v_cache is a view of k_cache, so v_scale must be the tensor k_scale")
        v = v[:, :, :0, :0]
    found = [scale for scale in (k_scale, v_scale) if _is_found(scale, k_cache)]
    plan.call(lambda *written: torch.autograd.graph.increment_version(written), k_cache, v_cache, *found)

    config = {"element": k.dtype, "length": lengths.dtype, "page": torch.int32 if pages is None else pages.dtype}
    given = {"k": k, "v": v, "lengths": lengths, "pages": pages, "ends": ends}
    given |= {"k_cache": as_bytes(k_cache), "v_cache": as_bytes(v_cache)}
    blocks = k.shape[0] * max(k.shape[1], 1)
    if k_cache.dtype in checks.FLOATS:
        config |= {"angle": k.dtype if cos is None else cos.dtype, "interleaved": interleaved or cos is None}
        plan.launch(templates.kernel("attention/cache_append", **config), **given, cos=cos, sin=sin, grid=blocks)
        return
    kernel = templates.kernel(
        "attention/quantized_append", **config, is_fp8=k_cache.dtype != torch.int8,
        finds_key_scales=_is_found(k_scale, k_cache), finds_value_scales=_is_found(v_scale, k_cache),
    )  # fmt: skip
    k_scale, v_scale = (None if scale is None else scale.expand(k_cache.shape[:-1]) for scale in (k_scale, v_scale))
    across = min(ceil_div(k.shape[2] + v.shape[2], _QUANTIZED_ROWS), _MOST_BLOCKS_ACROSS)
    plan.launch(kernel, **given, k_scale=k_scale, v_scale=v_scale, grid=(blocks, across))


def _check_values(
    k_cache: Any, v_cache: Any, k: Any, v: Any, lengths: Any, pages: Any, cos: Any, sin: Any, *_: Any
) -> None:
    """Raises where the kernel would drop a token or write NaN."""
    tokens, page_size = k.shape[1], k_cache.shape[1]
    capacity = page_size * (1 if pages is None else pages.shape[1])
    checks.values_within(
        "kv_lens or cache_seqlens", lengths, 0, (capacity if cos is None else min(capacity, len(cos))) - tokens
    )
    if pages is not None:
        starts = torch.arange(pages.shape[1], device=k.device) * page_size
        written = (starts < lengths[:, None] + tokens) & (starts + page_size > lengths[:, None])
        checks.values_within("block_table", pages * written, 0, len(k_cache) - 1)


_op = Op(
    "cache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? pages, "
    "Tensor? cos, Tensor? sin, bool interleaved, Tensor(c!)? ends=None, Tensor(d!)? k_scale=None, "
    "Tensor(e!)? v_scale=None) -> ()",
    append,
    lambda *arguments: None,
    check=_check,
    check_values=_check_values,
    aliases=(("k_cache", "v_cache"), ("k_scale", "v_scale")),
)
