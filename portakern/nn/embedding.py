"""`pk.nn.Int8Embedding`."""

from __future__ import annotations

from typing import Any

import torch

from portakern.nn import float_layers
from portakern.nn.layer import QuantizedLayer
from portakern.ops import checks
from portakern.weights import Int8Weight, PackedWeight, weight_of


class _ScaledEmbedding(torch.nn.Embedding):
    def __init__(self, *sizes: Any, embed_scale: float) -> None:
        super().__init__(*sizes)
        self.embed_scale = embed_scale

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return super().forward(input_ids) * self.embed_scale


class Int8Embedding(QuantizedLayer):
    """A frozen int8 or packed table, of which only the rows that are looked up are decoded.

    `Int8Linear(embedding.int8_weight)` is a head that shares its memory.

    Args:
        embed_scale: multiplies the rows.
        dtype: of the rows; torch's default if None.
    """

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False  # adapters read these
    _own_attributes = (*QuantizedLayer._own_attributes, "in_features", "out_features", "_float_class", "_factors")

    def __init__(
        self, weight: Int8Weight | PackedWeight, *, padding_idx: int | None = None, embed_scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__(weight, dtype, None)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.embed_scale = padding_idx, float(embed_scale)
        self._float_class: Any = torch.nn.Embedding if embed_scale == 1 else _ScaledEmbedding
        self._factors: dict[torch.dtype, float] = {}  # where they differ from embed_scale

    @classmethod
    def replacing(cls, embedding: Any, weight: Int8Weight | PackedWeight) -> Int8Embedding:
        """A layer with that weight, and all else from a torch.nn.Embedding or a scaled one of Transformers'."""
        if not float_layers.is_embedding(embedding):
            raise TypeError(f"embedding must only look rows up and scale them, got a {type(embedding).__name__}")
        rounds = hasattr(embedding, "scalar_embed_scale")  # Gemma rounds its scale to the rows' dtype
        scale = embedding.scalar_embed_scale if rounds else getattr(embedding, "embed_scale", 1.0)
        layer = cls(weight, padding_idx=embedding.padding_idx, embed_scale=scale, dtype=embedding.weight.dtype)
        if layer._shape != tuple(embedding.weight.shape):
            raise ValueError(f"weight must have shape {list(embedding.weight.shape)}, got {list(weight.shape)}")
        if rounds:
            layer._factors = {dtype: torch.tensor(scale, device="cpu").to(dtype).item() for dtype in checks.FLOATS}
        if hasattr(embedding, "embed_scale"):
            layer._float_class = type(embedding)
        float_layers.hand_over(embedding, layer)
        return layer

    def to_embedding(self, dtype: torch.dtype | None = None) -> Any:
        """A float embedding with the dequantised table."""
        table, is_plain = self.dequantized(dtype), self._float_class is torch.nn.Embedding
        with torch.device("meta"):
            options = {} if is_plain else {"embed_scale": self.embed_scale}
            embedding = self._float_class(*self._shape, self.padding_idx, **options)
        embedding.weight = torch.nn.Parameter(table)
        if "embed_scale" in embedding._buffers:
            embedding.embed_scale = torch.tensor(self.embed_scale, device=table.device)
        float_layers.hand_over(self, embedding)
        return embedding

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        checks.tensor("input_ids", input_ids, checks.INDICES)
        values, scales, rotated = self._operands()
        ids, dtype = input_ids.flatten(), self._like.dtype
        form = self.in_features, self.weight_block or 0, rotated, self.kind
        # index_select refuses a negative id, as a float embedding does, where indexing would wrap around.
        rows = weight_of(values.index_select(0, ids), scales.index_select(0, ids), *form).dequantize()
        rows = rows.view(*input_ids.shape, self.in_features).to(dtype)
        return rows if self.embed_scale == 1 else rows * self._factors.get(dtype, self.embed_scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {super().extra_repr()}"
