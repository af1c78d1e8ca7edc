"""Packed weights and experts beside cuBLAS on bf16 weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.functional import linear, pad

from portakern import reference
from portakern.ops.int8 import grouped_linear, int8_linear, quantize
from portakern.suite.accuracy import error_share
from portakern.tools.bench.measure import Contest, Row, sample
from portakern.weights import Int8Weight, PackedWeight, packing

_LARGEST = 2.0**-4  # about, of an element


def random_blocks(kind: str, *shape: int, device: torch.device) -> torch.Tensor:
    """A tensor of that shape as a GGUF file has it, with any codes, and with scales like a trained model's."""
    block = packing.TYPES[kind]
    blocks = torch.randint(
        256, (*shape[:-1], shape[-1] // block.elements, block.bytes), dtype=torch.uint8, device=device
    )
    for at, most in block.halves.items():
        halves = torch.randn(*blocks.shape[:-1], 1, device=device) * _LARGEST / most
        blocks[..., list(block.header[at : at + 2])] = halves.half().view(torch.uint8)
    if not block.halves:
        blocks[..., 0] = blocks[..., 0] % 3 + 119
    return blocks.flatten(-2)


def _weight(kind: str, *shape: int, device: torch.device) -> Int8Weight | PackedWeight:
    if kind == "int8":
        return quantize(torch.randn(shape, dtype=torch.bfloat16, device=device), rotate=True)
    parts = packing.repacked(random_blocks(kind, *shape, device=device), packing.TYPES[kind])
    return PackedWeight(*parts, shape[-1], kind)


def _mode(weight: Int8Weight | PackedWeight, rows: int, activations: str | None) -> str:
    return activations or (weight.default_mode(rows) if isinstance(weight, PackedWeight) else "row")


def _error(out: torch.Tensor, x: torch.Tensor, weight: Int8Weight | PackedWeight, mode: str) -> float:
    """The mode's rounding is part of the baseline."""
    some, exact = sample(len(x), x.device), weight.dequantize()
    if mode == "row" and isinstance(weight, PackedWeight):
        weight = reference.quantize(exact, rotate=True)
    baseline = reference.int8_linear(x[some], weight, activations=mode, block=32)
    return error_share(out[some], x[some].double() @ exact.double().T, baseline)


def layer(
    device: torch.device, kind: str, M: int, N: int = 14336, K: int = 4096, activations: str | None = None
) -> Contest:
    x, weight = torch.randn(M, K, dtype=torch.bfloat16, device=device), _weight(kind, N, K, device=device)
    floats = weight.dequantize().bfloat16()
    return Contest(
        lambda: int8_linear(x, weight, activations=activations), {"bf16 linear": lambda: linear(x, floats)},
        lambda out: _error(out, x, weight, _mode(weight, M, activations)), operations=2 * M * N * K,
    )  # fmt: skip


def experts(device: torch.device, kind: str, E: int, N: int, K: int, rows: int) -> Contest:
    x, weight = torch.randn(rows, K, dtype=torch.bfloat16, device=device), _weight(kind, E, N, K, device=device)
    counts = torch.randint(E, (rows,), device=device).bincount(minlength=E)
    ends, floats = counts.cumsum(0).int(), weight.dequantize().bfloat16()
    offsets = pad(ends, (1, 0))

    def error(out: torch.Tensor) -> float:
        busy, mode = counts.nonzero()[:, 0], _mode(weight, rows, None)
        chosen = {
            expert: slice(*offsets[expert : expert + 2].tolist())
            for expert in busy[sample(len(busy), device, 4)].tolist()
        }
        return max(_error(out[own], x[own], weight.select(expert), mode) for expert, own in chosen.items())

    peers = {"bf16 _grouped_mm": lambda: torch._grouped_mm(x, floats.mT, ends)}
    return Contest(lambda: grouped_linear(x, weight, offsets), peers, error, operations=2 * rows * N * K)


def _layer_row(kind: str, M: int, **options: Any) -> Row:
    table = f"{kind}{', float activations' if options else ''}"
    return Row(table, f"M{M} N14336 K4096", functools.partial(layer, kind=kind, M=M, **options))


def _experts_row(kind: str, E: int, N: int, K: int, rows: int) -> Row:
    return Row(f"experts, {kind}", f"E{E} N{N} K{K}, {rows} rows", lambda device: experts(device, kind, E, N, K, rows))


_USUAL = ("Q4_0", "Q4_K")
_EXPERTS = ((128, 1536, 2048, 256), (128, 1536, 2048, 32768), (8, 28672, 4096, 8192))
ROWS = [
    *(_layer_row(kind, M) for kind in packing.TYPES for M in (1, *(16, 64) * (kind in _USUAL), 512, 4096)),
    *(_layer_row(kind, 4096, activations="float") for kind in _USUAL),
    *(_experts_row(kind, *shape) for kind in ("int8", "Q4_K") for shape in _EXPERTS),
]
