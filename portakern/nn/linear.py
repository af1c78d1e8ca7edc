"""`pk.nn.Int8Linear`."""

from __future__ import annotations

from typing import Any

import torch

from portakern.nn import float_layers
from portakern.nn.layer import QuantizedLayer
from portakern.ops.int8.linear import int8_linear, op
from portakern.ops.int8.weight import quantize
from portakern.weights import Int8Weight, PackedWeight

_Weight = Int8Weight | PackedWeight


class Int8Linear(QuantizedLayer):
    """A frozen int8 or packed weight with a float bias. docs/models.md describes its state_dict."""

    _oldest_format = 1

    def __init__(self, weight: _Weight, bias: Any = None, *, activations: str | None = None, block: int = 128) -> None:
        super().__init__(weight, None if bias is None else bias.dtype, activations, block)
        self.bias = bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)

    @classmethod
    def from_linear(
        cls, linear: Any, *, activations: str | None = None, block: int = 128, rotate: bool = True,
        weight_block: int | None = None,
    ) -> Int8Linear:  # fmt: skip
        """From a torch.nn.Linear, or from Transformers' Conv1D. The bias and the hooks are shared, not copied."""
        if not float_layers.is_linear(linear):
            raise TypeError(f"linear must be a torch.nn.Linear or a Transformers Conv1D, got {type(linear).__name__}")
        if lost := float_layers.obstacle(linear):
            raise TypeError(f"linear must be a plain linear layer, but this {type(linear).__name__} has {lost}")
        weight = quantize(float_layers.matrix_of(linear), block=weight_block, rotate=rotate)
        return cls.replacing(linear, weight, activations=activations, block=block)

    @classmethod
    def replacing(cls, linear: Any, weight: _Weight, **options: Any) -> Int8Linear:
        """A layer with that weight, and all else from `linear`."""
        layer = cls(weight, linear.bias, **options)
        layer._like = layer._like.to(linear.weight.dtype)
        layer.transposed = float_layers.is_conv1d(linear)
        float_layers.hand_over(linear, layer)
        return layer

    def to_linear(self, dtype: torch.dtype | None = None) -> Any:
        """A torch.nn.Linear, or a Conv1D if it came from one, with the dequantised weight and a copy of the bias."""
        dtype = dtype or self._like.dtype
        with torch.device("meta"):
            if self.transposed:
                from transformers.pytorch_utils import Conv1D

                linear = Conv1D(self.out_features, self.in_features)
            else:
                linear = torch.nn.Linear(self.in_features, self.out_features, bias=False)
        linear.weight = torch.nn.Parameter(self.dequantized(dtype))
        if self.bias is not None:
            linear.bias = torch.nn.Parameter(self.bias.detach().to(dtype, copy=True), self.bias.requires_grad)
        float_layers.hand_over(self, linear)
        return linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.multiply(x, self.bias)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        values, scales, rotated = self._operands()
        if not isinstance(x, torch.Tensor):
            return int8_linear(x, self.int8_weight, bias, activations=self.activations, block=self.block)
        form = self.in_features, self.weight_block or 0, rotated
        return op.call(x, bias, values, scales, *form, self.activations, self.block, self.kind, self.is_wide)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, activations={self.activations!r}, {super().extra_repr()}"
