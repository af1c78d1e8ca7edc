"""GPU kernels written once, for NVIDIA and AMD. Importing this compiles nothing and needs no GPU."""

from portakern import distributed, flash_attn, integrations, nn, reference
from portakern.nn.conversion import quantize_model
from portakern.nn.gguf_files import read_gguf
from portakern.nn.gguf_weights import from_gguf
from portakern.ops.attention import attention, scaled_dot_product_attention
from portakern.ops.attention.cache_append import append_to_cache
from portakern.ops.attention.merge import merge_attention
from portakern.ops.attention.rope import rope
from portakern.ops.delta_rule import gated_delta_rule
from portakern.ops.int8 import Int8Weight, PackedWeight, grouped_linear, int8_linear, int8_matmul, quantize
from portakern.ops.inverse import chunked_inverse
from portakern.ops.softmax import cross_entropy, linear_cross_entropy, log_softmax, softmax
from portakern.runtime.errors import CompileError, DeviceError, Error, ToolchainError
from portakern.runtime.kernel import Kernel
from portakern.runtime.settings import config
from portakern.tools.capabilities import probe, wave_size

__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "Int8Weight",
    "Kernel",
    "PackedWeight",
    "ToolchainError",
    "append_to_cache",
    "attention",
    "chunked_inverse",
    "config",
    "cross_entropy",
    "distributed",
    "flash_attn",
    "from_gguf",
    "gated_delta_rule",
    "grouped_linear",
    "int8_linear",
    "int8_matmul",
    "integrations",
    "linear_cross_entropy",
    "log_softmax",
    "merge_attention",
    "nn",
    "probe",
    "quantize",
    "quantize_model",
    "read_gguf",
    "reference",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
    "wave_size",
]
