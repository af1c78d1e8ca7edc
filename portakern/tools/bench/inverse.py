"""The chunked inverse beside FLA's and torch's, and beside a copy."""

from __future__ import annotations

import functools
import random

import torch

from portakern import reference
from portakern.ops.inverse import chunked_inverse
from portakern.suite.accuracy import error_share
from portakern.tools.bench.measure import Contest, Row, copy_of
from portakern.tools.bench.random_shapes import HEADS, random_size, row_of


def solve_tril(a: torch.Tensor, cu_seqlens: torch.Tensor | None = None) -> torch.Tensor:
    from fla.ops.utils import solve_tril

    return solve_tril(a, cu_seqlens=cu_seqlens, output_dtype=a.dtype)


def inverse(device: torch.device, C: int, B: int = 4, T: int = 8192, H: int = 32) -> Contest:
    chunks = (torch.randn(B, T // C, H, C, C, device=device) * C**-0.5).tril(-1)
    a = chunks.transpose(2, 3).reshape(B, T, H, C)
    identity = torch.eye(C, device=device)

    def error(x: torch.Tensor) -> float:
        last = a[-1:, -4 * C :]
        truth, baseline = (reference.chunked_inverse(values, layout="bsnd") for values in (last.double(), last))
        return error_share(x[-1:, -4 * C :], truth, baseline, factor=4)

    peers = {
        "FLA": lambda: solve_tril(a),
        "torch": lambda: torch.linalg.solve_triangular(chunks, identity, upper=False, unitriangular=True),
        "copy": copy_of(a),
    }
    return Contest(lambda: chunked_inverse(a, layout="bsnd"), peers, error, moved_bytes=2 * a.nbytes)


def packed(device: torch.device, C: int, sequences: int = 64, T: int = 32768, H: int = 32) -> Contest:
    """Sequences of random lengths, beside as many tokens in sequences of one length."""
    even = torch.arange(0, T + 1, T // sequences, dtype=torch.int32, device=device)
    mixed = even.clone()
    mixed[1:-1] = torch.randperm(T - 1, device=device)[: sequences - 1].sort().values + 1
    tokens = torch.arange(T, device=device)
    row_in_chunk = (tokens - mixed[torch.searchsorted(mixed[1:], tokens, right=True)]) % C
    below_diagonal = torch.arange(C, device=device) < row_in_chunk[:, None, None]  # FLA needs zeros elsewhere
    a = torch.randn(1, T, H, C, device=device) * C**-0.5 * below_diagonal

    def error(x: torch.Tensor) -> float:
        head = a[:, :, -1:]
        truth, baseline = (reference.chunked_inverse(h, layout="bsnd", cu_seqlens=mixed) for h in (head.double(), head))
        return error_share(x[:, :, -1:], truth, baseline, factor=4)

    peers = {
        "FLA": lambda: solve_tril(a, mixed),
        "even lengths": lambda: chunked_inverse(a, layout="bsnd", cu_seqlens=even),
        "unpacked": lambda: chunked_inverse(a, layout="bsnd"),
        "copy": copy_of(a),
    }
    return Contest(lambda: chunked_inverse(a, layout="bsnd", cu_seqlens=mixed), peers, error, moved_bytes=2 * a.nbytes)


ROWS = [
    Row(
        "inverse, C <= 64" if C <= 64 else "inverse, C = 128",
        f"B4 T8192 H32 C{C} fp32",
        functools.partial(inverse, C=C),
    )
    for C in (16, 32, 64, 128)
]
ROWS += [
    Row("inverse, packed", f"64 sequences in T32768 H32 C{C} fp32", functools.partial(packed, C=C))
    for C in (16, 32, 64)
]


def random_row(chance: random.Random) -> Row:
    C = chance.choice((16, 32, 64, 64, 128))
    T = random_size(chance, 512, 16384) // C * C
    return row_of(
        "inverse",
        inverse,
        {"B": random_size(chance, 1, 2**15 // T), "T": T, "H": chance.choice(HEADS)[0], "C": C},
    )
