"""int8 products, and linear layers on quantised weights."""

from __future__ import annotations

import torch

from portakern.kernel import Kernel
from portakern.ops.int8 import few_rows, float_product, product
from portakern.ops.int8.linear import int8_linear
from portakern.ops.int8.matmul import int8_matmul
from portakern.ops.int8.weight import Int8Weight, quantize
from portakern.targets import Target

__all__ = ["Int8Weight", "default_kernels", "int8_linear", "int8_matmul", "quantize"]


def default_kernels(target: Target) -> dict[str, Kernel]:
    def kernel(output: torch.dtype, rows: int = 8192, **form: int) -> Kernel:
        return product.Choice(target, 128, rows, 8192, 8192, product.Form(**form)).kernel(output)

    one_row = few_rows.Layer(1, 4096, product.Form(), quantizes=True)
    return {
        "int32": kernel(torch.int32),
        "scaled bf16": kernel(torch.bfloat16),
        "scaled bf16, M=16": kernel(torch.bfloat16, 16),
        "blocks of 32, M=16": kernel(torch.bfloat16, 16, a_block=32, b_block=32),
        "blocks of 128": kernel(torch.bfloat16, a_block=128),
        "blocks of 32": kernel(torch.bfloat16, a_block=32, b_block=32),
        "15bit": kernel(torch.bfloat16, high_plane=True),
        "layer, M=1": few_rows.kernel(target, one_row, torch.bfloat16, torch.bfloat16, rotate=True),
        "float activations": float_product.kernel(target, torch.bfloat16, torch.bfloat16, transposed=False),
    }
