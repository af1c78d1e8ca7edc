"""Quantised layers, the conversion of models to them, and GGUF files."""

from portakern.nn.linear import Int8Linear

__all__ = ["Int8Linear"]
