"""GPT-2 and a stack of Llama layers, with random weights. Each is given its attention, over [B, T, H, D]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Gpt2Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, attend: Attend) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(attend(q, k, v).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, positions: int) -> None:
        super().__init__()
        self.words, self.positions = (nn.Parameter(0.02 * torch.randn(rows, width)) for rows in (vocabulary, positions))
        self.layers = nn.ModuleList(Gpt2Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: torch.Tensor, attend: Attend, loss: Callable[..., Any]) -> torch.Tensor:
        """The loss of predicting each token from those before it. `loss` takes the last states, the head's weight and
        the targets.
        """
        x = functional.embedding(ids[:, :-1], self.words) + self.positions
        for layer in self.layers:
            x = layer(x, attend)
        return loss(self.norm(x).flatten(0, 1), self.words, ids[:, 1:].flatten())


class LlamaLayer(nn.Module):
    """Projections that read the same input are one matrix, as servers have them."""

    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.heads, self.head_size = (heads, kv_heads, kv_heads), width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.heads) * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_and_up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size)).split(self.heads, 2)
        x = x + self.out(attend(_rotated(q, cos, sin), _rotated(k, cos, sin), v).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def rotary_tables(tokens: int, head_size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    frequencies = 500000 ** -(torch.arange(0, head_size, 2, device=device) / head_size)
    angles = torch.arange(tokens, device=device)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
