"""Fused attention, forward and backward."""

from __future__ import annotations

from portakern.ops.attention.api import attention
from portakern.ops.attention.examples import default_kernels
from portakern.ops.attention.sdpa import scaled_dot_product_attention

__all__ = ["attention", "default_kernels", "scaled_dot_product_attention"]
