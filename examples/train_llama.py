"""Trains a small Llama-style model twice from one seed: with portakern's attention, RoPE and loss, and with torch's.

python examples/train_llama.py [--steps 50] [--device cpu]
"""

from __future__ import annotations

import argparse
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import portakern as pk

HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 4, 2, 32, 2
WIDTH = HEADS * HEAD_SIZE
TOLERANCE = 0.01  # of the loss


def attend_with_portakern(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cos: Any, sin: Any) -> Any:
    return pk.attention(pk.rope(q, cos, sin), pk.rope(k, cos, sin), v, causal=True)


def attend_with_torch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cos: Any, sin: Any) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (pk.reference.rope(q, cos, sin), pk.reference.rope(k, cos, sin), v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def loss_with_torch(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> Any:
    return functional.cross_entropy(functional.linear(x, weight), target)


OPS = {"portakern": (attend_with_portakern, pk.linear_cross_entropy), "torch": (attend_with_torch, loss_with_torch)}


class Layer(nn.Module):
    def __init__(self, attend: Any) -> None:
        super().__init__()
        self.attend = attend
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        positions, pairs = (torch.arange(n, device=x.device) for n in (x.shape[1], HEAD_SIZE // 2))
        angles = positions[:, None] * 10000 ** (-pairs / len(pairs))
        qkv = self.qkv(self.norms[0](x)).bfloat16().unflatten(-1, (-1, HEAD_SIZE)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        x = x + self.mix(self.attend(*qkv, angles.cos(), angles.sin()).flatten(2).float())
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


def train(attend: Any, loss_of: Any, device: str, steps: int, corpus: ModuleType = argparse) -> list[float]:
    """Each step's loss, in predicting the next byte of a module's source."""
    batch, length = (2, 96) if device == "cpu" else (16, 512)
    text = torch.tensor(list(inspect.getsource(corpus).encode()))
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(256, WIDTH), *(Layer(attend) for _ in range(LAYERS)), nn.RMSNorm(WIDTH)).to(
        device
    )
    head = nn.Linear(WIDTH, 256, bias=False).to(device)
    optimiser, losses = torch.optim.AdamW([*body.parameters(), head.weight], lr=2e-3), []
    for _ in range(steps):
        tokens = text[torch.randint(len(text) - length, (batch, 1)) + torch.arange(length + 1)].to(device)
        states = body(tokens[:, :-1]).flatten(0, 1)
        with torch.autocast(states.device.type, torch.bfloat16):
            loss = loss_of(states, head.weight, tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def largest_gap(ours: list[float], theirs: list[float]) -> float:
    return (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")

    ours, theirs = (train(*ops, options.device, options.steps) for ops in OPS.values())
    print("step  portakern  torch")
    for step in sorted({*range(0, options.steps, 10), options.steps - 1}):
        print(f"{step:4}  {ours[step]:9.4f}  {theirs[step]:.4f}")
    print(f"the losses differ by at most {largest_gap(ours, theirs):.3%}")
    if not largest_gap(ours, theirs) <= TOLERANCE:
        sys.exit("the two runs went apart")


if __name__ == "__main__":
    main()
