"""Quantised layers, the conversion of models to them, and GGUF files."""

from portakern.nn.embedding import Int8Embedding
from portakern.nn.experts import Int8GroupedLinear, set_expert_weights
from portakern.nn.linear import Int8Linear

__all__ = ["Int8Embedding", "Int8GroupedLinear", "Int8Linear", "set_expert_weights"]
