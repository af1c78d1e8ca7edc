"""Attention beside torch's SDPA, forced to FlashAttention-2 and to cuDNN."""

from __future__ import annotations

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from portakern import reference
from portakern.bench.measure import Contest, Row
from portakern.ops.attention import attention
from portakern.suite.accuracy import error_share

PEERS = {"FA-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        by_head = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2])


def forward(device: torch.device, B: int, H: int, Hkv: int, T: int, D: int, causal: bool) -> Contest:
    q, k, v = (torch.randn(B, T, heads, D, dtype=torch.bfloat16, device=device) for heads in (H, Hkv, Hkv))

    def error_of_last_head(out: torch.Tensor) -> float:
        head = [x[-1:, :, -1:] for x in (q, k, v)]
        truth = reference.attention(*(x.double() for x in head), causal=causal)
        return error_share(out[-1:, :, -1:], truth, reference.attention(*head, causal=causal))

    return Contest(
        lambda: attention(q, k, v, causal=causal),
        {name: functools.partial(_sdpa, backend, q, k, v, causal) for name, backend in PEERS.items()},
        error_of_last_head,
        operations=4 * B * H * T * T * D / (2 if causal else 1),
    )


SHAPES = (
    (16, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 128, True),
    (2, 32, 8, 8192, 128, True),
    (4, 16, 16, 4096, 128, False),
)

ROWS = [
    Row(
        "attention forward",
        f"B{B} H{H} Hkv{Hkv} T{T} D{D} {'causal' if causal else 'full'}",
        functools.partial(forward, B=B, H=H, Hkv=Hkv, T=T, D=D, causal=causal),
    )
    for B, H, Hkv, T, D, causal in SHAPES
]
