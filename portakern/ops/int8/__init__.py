"""int8 products, and linear layers on quantised weights."""

from portakern.ops.int8.family import FAMILY
from portakern.ops.int8.grouped import grouped_linear
from portakern.ops.int8.linear import int8_linear
from portakern.ops.int8.matmul import int8_matmul
from portakern.ops.int8.weight import quantize
from portakern.weights import Int8Weight, PackedWeight

__all__ = ["FAMILY", "Int8Weight", "PackedWeight", "grouped_linear", "int8_linear", "int8_matmul", "quantize"]
