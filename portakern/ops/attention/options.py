"""Attention's options, in the form that the torch op takes them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portakern.ops import checks

UNBOUNDED = -1


class Extras(NamedTuple):
    """The optional tensors."""

    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    seed: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    kv_lens: torch.Tensor | None = None
    block_table: torch.Tensor | None = None
    key_spans: torch.Tensor | None = None


class Scales(NamedTuple):
    """Of an 8-bit cache."""

    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None


def by_name(extras: Extras) -> dict[str, Any]:
    """torch 2.6 cannot trace a named tuple's `_asdict`."""
    return dict(zip(Extras._fields, extras, strict=True))


class Options(NamedTuple):
    left: int = UNBOUNDED
    right: int = UNBOUNDED  # 0 if causal
    top_left: bool = False
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    repeatable: bool = False  # the backward pass, whatever torch's own switch says


# Exported programs name arguments by their place, so new ones come last.
_BEFORE_OPTIONS = Extras._fields.index("key_spans")
_AFTER_OPTIONS = _BEFORE_OPTIONS + len(Options._fields)
SCHEMA = ", ".join(f"Tensor? {name}" for name in Extras._fields[:_BEFORE_OPTIONS]) + (
    ", SymInt left, SymInt right, bool top_left, float? scale, float softcap, float dropout_p, bool repeatable"
    ", Tensor? key_spans=None"
)


def split(arguments: tuple[Any, ...]) -> tuple[Extras, Options]:
    """The arguments that SCHEMA describes, and which come first."""
    extras = Extras(*arguments[:_BEFORE_OPTIONS], *arguments[_AFTER_OPTIONS : _AFTER_OPTIONS + 1])
    return extras, Options(*arguments[_BEFORE_OPTIONS:_AFTER_OPTIONS])


def joined(extras: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...]:
    return (*extras[:_BEFORE_OPTIONS], *options, *extras[_BEFORE_OPTIONS:])


def as_scale(name: str, scale: Any, cache: Any) -> Any:
    """A number becomes a tensor."""
    if not isinstance(scale, (int, float)):
        return scale
    checks.dense(name[0], cache)
    return cache.new_full((), checks.number(name, scale, -math.inf, math.inf), dtype=torch.float32)


def parse(causal: Any, scale: Any, window: Any, softcap: Any, dropout_p: Any, deterministic: Any = False) -> Any:
    """The fields of Options, as a plain tuple."""
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ValueError(f"causal must be False, True, 'bottom_right' or 'top_left', got {causal!r}")
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window(window)
    if scale is not None and not (type(scale) is float and -math.inf < scale < math.inf):  # which is quicker to see
        scale = checks.number("scale", scale, -math.inf, math.inf)
    softcap = 0.0 if softcap is None else checks.number("softcap", softcap, 0, math.inf)
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = checks.number("dropout_p", dropout_p, 0, 1)
    return left, 0 if causal else right, causal == "top_left", scale, softcap, dropout_p, bool(deterministic)


def _integer(value: Any) -> Any:
    """`operator.index` would fix a traced size at today's value."""
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)


def _window(window: Any) -> tuple[int, int]:
    try:
        left, right = (UNBOUNDED if side is None else _integer(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(f"window must be a pair (left, right) of integers or None, got {window!r}") from None
    if min(left, right) < UNBOUNDED:
        raise ValueError(f"window's sides must be at least 0, or None or -1 for no bound, got {window!r}")
    return min(left, checks.LONGEST), min(right, checks.LONGEST)
