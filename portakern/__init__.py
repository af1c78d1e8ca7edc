"""GPU kernels written once, for NVIDIA and AMD. Importing this compiles nothing and needs no GPU."""

from portakern import reference
from portakern.capabilities import probe
from portakern.errors import CompileError, DeviceError, Error, ToolchainError
from portakern.kernel import Kernel
from portakern.ops.attention import attention, scaled_dot_product_attention
from portakern.ops.int8 import int8_matmul
from portakern.ops.inverse import chunked_inverse
from portakern.ops.merge import merge_attention
from portakern.ops.rope import rope
from portakern.ops.softmax import cross_entropy, log_softmax, softmax
from portakern.settings import config

__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "Kernel",
    "ToolchainError",
    "attention",
    "chunked_inverse",
    "config",
    "cross_entropy",
    "int8_matmul",
    "log_softmax",
    "merge_attention",
    "probe",
    "reference",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
]
