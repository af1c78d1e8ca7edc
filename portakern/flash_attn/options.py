"""FlashAttention's options, as `pk.attention`'s."""

from __future__ import annotations

import math
from typing import Any

from portakern.ops import checks


def scoring(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any) -> dict[str, Any]:
    """There, any negative side of a window is unbounded, and any cap that is not positive is off."""
    if causal not in (False, True):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    try:
        left, right = (max(side, -1) for side in window_size)
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be a pair (left, right) of integers, got {window_size!r}") from None
    return {
        "scale": None if softmax_scale is None else checks.number("softmax_scale", softmax_scale, -math.inf, math.inf),
        "causal": bool(causal),
        "window": (left, right),
        "softcap": max(checks.number("softcap", softcap, -math.inf, math.inf), 0.0),
        "alibi_slopes": alibi_slopes,
    }
