"""Attention, and the ops around it."""

from portakern.ops.attention.api import attention
from portakern.ops.attention.family import FAMILY
from portakern.ops.attention.sdpa import scaled_dot_product_attention

__all__ = ["FAMILY", "attention", "scaled_dot_product_attention"]
