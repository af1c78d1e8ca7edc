"""Each op in a few lines of plain PyTorch: the specification that the kernels are compared with.

They work in their inputs' dtype. Given float64 they are the truth, and given the real dtype they are the baseline.
"""

from portakern.reference.attention import attention, merge_attention, scaled_dot_product_attention
from portakern.reference.delta_rule import gated_delta_rule
from portakern.reference.int8 import grouped_linear, int8_linear, int8_matmul, quantize
from portakern.reference.inverse import chunked_inverse
from portakern.reference.kvcache import append_to_cache, flash_attn_with_kvcache
from portakern.reference.rope import rope
from portakern.reference.softmax import cross_entropy, linear_cross_entropy, log_softmax, softmax

__all__ = [
    "append_to_cache",
    "attention",
    "chunked_inverse",
    "cross_entropy",
    "flash_attn_with_kvcache",
    "gated_delta_rule",
    "grouped_linear",
    "int8_linear",
    "int8_matmul",
    "linear_cross_entropy",
    "log_softmax",
    "merge_attention",
    "quantize",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
]
