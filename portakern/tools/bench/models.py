"""Whole models with our ops in them, beside stock PyTorch with SDPA. Both sides are compiled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from portakern import reference
from portakern.nn import Int8Linear
from portakern.nn.conversion import quantize_model
from portakern.ops.attention import attention
from portakern.ops.softmax import linear_cross_entropy
from portakern.suite.accuracy import Mismatch, error_share
from portakern.tools.bench import networks
from portakern.tools.bench.attention_peers import torch_attention
from portakern.tools.bench.measure import Call, Contest, Row

_CHECKED_TOKENS = 256  # the first ones, which depend on no others


def _our_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return attention(q, k, v, causal=True)


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch_attention(q, k, v, causal=True)


def _stock_loss(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(functional.linear(x, weight), target)


def training(
    device: torch.device, B: int = 16, T: int = 1024, layers: int = 12, width: int = 768, heads: int = 12,
    vocabulary: int = 50304, backend: str = "inductor",
) -> Contest:  # fmt: skip
    """A step of GPT-2 under bf16 autocast: forward, backward and AdamW. It is judged by two gradients."""
    stock = networks.Gpt2(layers, width, heads, vocabulary, T).to(device)
    ours, ids = copy.deepcopy(stock), torch.randint(vocabulary, (B, T + 1), device=device)
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)

    def judged_gradients(model: Any) -> list[torch.Tensor]:
        return [model.words.grad, model.layers[0].qkv.weight.grad]

    def differentiate(model: Any, forward: Any, *ops: Any) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = forward(ids, *ops)
        loss.backward()
        return judged_gradients(model)

    def stepper(model: Any, forward: Any, *ops: Any) -> Call:
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def step() -> list[torch.Tensor]:
            gradients = differentiate(model, forward, *ops)
            optimiser.step()
            return gradients

        return step

    stock_ops = (_sdpa, _stock_loss)
    for sequence in ids.split(1):  # in fp32, which a whole batch might not fit in
        (stock(sequence, *stock_ops) / B).backward()
    truth, baseline = judged_gradients(stock), differentiate(stock, stock, *stock_ops)

    def error(gradients: list[torch.Tensor]) -> float:
        return max(error_share(*three, factor=3) for three in zip(gradients, truth, baseline, strict=True))

    peers = {"compiled": stepper(stock, compiled(stock), *stock_ops), "eager": stepper(stock, stock, *stock_ops)}
    return Contest(stepper(ours, compiled(ours), _our_attention, linear_cross_entropy), peers, error)


def prefill(
    device: torch.device, T: int = 2048, layers: int = 32, width: int = 4096, hidden: int = 14336, heads: int = 32,
    kv_heads: int = 8, backend: str = "inductor",
) -> Contest:  # fmt: skip
    """Llama's layers in bf16, with ours in int8. Rounding to int8 is part of the baseline, by `pk.reference`."""
    with device:
        stock = [networks.LlamaLayer(width, hidden, heads, kv_heads).bfloat16() for _ in range(layers)]
    ours = [quantize_model(copy.deepcopy(layer)) for layer in stock]
    x = torch.randn(1, T, width, dtype=torch.bfloat16, device=device)
    cos, sin = networks.rotary_tables(T, width // heads, device)

    def run(stack: Iterable[torch.nn.Module], attend: networks.Attend, x: torch.Tensor) -> torch.Tensor:
        for layer in stack:
            x = layer(x, cos[: x.shape[1]], sin[: x.shape[1]], attend)
        return x

    @torch.no_grad()
    def error(out: torch.Tensor) -> float:
        if not out.isfinite().all():
            raise Mismatch("the result is not finite")
        first = x[:, :_CHECKED_TOKENS]
        truth = run((copy.deepcopy(layer).float() for layer in stock), _sdpa, first.float())
        return error_share(out[:, :_CHECKED_TOKENS], truth, run(map(with_twins, ours), _sdpa, first))

    def call(function: Any, *arguments: Any) -> Call:
        return torch.no_grad()(lambda: function(*arguments, x))

    compiled = torch.compile(run, fullgraph=True, dynamic=False, backend=backend)
    peers = {"compiled": call(compiled, stock, _sdpa), "eager": call(run, stock, _sdpa)}
    return Contest(call(compiled, ours, _our_attention), peers, error)


def with_twins(layer: torch.nn.Module) -> torch.nn.Module:
    twin = copy.deepcopy(layer)
    for part in twin.modules():
        if isinstance(part, Int8Linear):
            part.forward = functools.partial(reference.int8_linear, weight=part.int8_weight)  # type: ignore[method-assign]
    return twin


ROWS = [
    Row("GPT-2 124M training step", "B16 T1024 V50304 bf16", training),
    Row("Llama 3 8B prefill, int8 layers", "32 layers, B1 T2048 bf16", prefill),
]
