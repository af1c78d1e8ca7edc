"""Attention beside torch's SDPA, forced to FlashAttention-2 and to cuDNN."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from portakern import reference
from portakern.ops.attention import attention
from portakern.ops.attention.merge import merge_attention
from portakern.runtime import settings
from portakern.suite.accuracy import error_share
from portakern.suite.attention_gradients import reference_results
from portakern.tools.bench.measure import Call, Contest, Row, SetUp, Workload, copy_of, on_the_host, sample
from portakern.tools.bench.random_shapes import HEADS, random_size, row_of

BF16 = torch.bfloat16
MIXED_LENGTHS = (8000, 37, 1200, 300, 4500, 90, 2048, 700, 6100, 15, 950, 3300, 128, 2600, 410, 2390)


def torch_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    """SDPA on [B, T, H, D]."""
    by_head = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]).transpose(1, 2)


def _sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> Any:
    with sdpa_kernel(backend):
        return torch_attention(q, k, v, causal)


PEERS = {
    "FA-2": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
}


def _inputs(device: torch.device, B: int, H: int, Hkv: int, Tq: int, Tk: int, D: int) -> list[torch.Tensor]:
    return [torch.randn(B, T, heads, D, dtype=BF16, device=device) for T, heads in ((Tq, H), (Tk, Hkv), (Tk, Hkv))]


def _last_head_error(out: torch.Tensor, inputs: list[torch.Tensor], **options: Any) -> float:
    head = [x[-1:, :, -1:] for x in inputs]
    truth = reference.attention(*(x.double() for x in head), **options)
    return error_share(out[-1:, :, -1:], truth, reference.attention(*head, **options))


def _contest(inputs: list[torch.Tensor], **options: Any) -> Contest:
    peers: dict[str, Call] = {name: functools.partial(peer, *inputs, **options) for name, peer in PEERS.items()}
    return Contest(lambda: attention(*inputs, **options), peers, lambda out: _last_head_error(out, inputs, **options))


def forward(device: torch.device, B: int, H: int, Hkv: int, T: int, D: int, causal: bool) -> Contest:
    contest = _contest(_inputs(device, B, H, Hkv, T, T, D), causal=causal)
    return dataclasses.replace(contest, operations=4 * B * H * T * T * D / (2 if causal else 1))


def held_back(device: torch.device, config: dict[str, Any], **shape: Any) -> Contest:
    contest = forward(device, **shape)

    def ours() -> Any:
        with settings.config(**config):
            return contest.ours()

    return dataclasses.replace(contest, ours=ours, peers={"FA-2": contest.peers["FA-2"]})


def backward(device: torch.device, B: int, H: int, Hkv: int, T: int, D: int, causal: bool) -> Contest:
    inputs = [x.requires_grad_() for x in _inputs(device, B, H, Hkv, T, T, D)]
    upstream = torch.randn_like(inputs[0])

    def differentiating(attend: Callable[..., torch.Tensor]) -> Call:
        out = functools.cache(lambda: attend(*inputs, causal=causal))
        return lambda: torch.autograd.grad(out(), inputs, upstream, retain_graph=True)

    def error(gradients: Any) -> float:
        def last_group(q: Any, k: Any, v: Any) -> list[torch.Tensor]:
            return [q[-1:, :, -(H // Hkv) :], k[-1:, :, -1:], v[-1:, :, -1:]]

        own = (last_group(*inputs), upstream[-1:, :, -(H // Hkv) :])
        expected = (reference_results(*own, dtype, causal)[1:] for dtype in (torch.float64, BF16))
        compared = zip(last_group(*gradients), *expected, strict=True)
        return max(error_share(ours, truth, baseline, 3) for ours, truth, baseline in compared)

    peers = {name: differentiating(peer) for name, peer in PEERS.items()}
    return Contest(differentiating(attention), peers, error, operations=10 * B * H * T * T * D / (2 if causal else 1))


def decode(
    device: torch.device, B: int, Tk: int, page_size: int = 0, H: int = 32, Hkv: int = 8, D: int = 128
) -> Contest:
    q, k, v = inputs = _inputs(device, B, H, Hkv, 1, Tk, D)
    contest = dataclasses.replace(_contest(inputs), moved_bytes=k.nbytes + v.nbytes)
    if not page_size:
        return contest
    order = torch.randperm(B * Tk // page_size, device=device)
    pages = [x.view(-1, page_size, Hkv, D)[order] for x in (k, v)]
    table, lengths = order.argsort().view(B, -1).int(), torch.full((B,), Tk, dtype=torch.int32, device=device)
    paged = functools.partial(attention, q, *pages, block_table=table, kv_lens=lengths)
    return dataclasses.replace(contest, ours=paged, peers={"cuDNN": contest.peers["cuDNN"], "unpaged": contest.ours})


def windowed(device: torch.device, T: int, window: int) -> Contest:
    inputs = _inputs(device, 1, 32, 8, T, T, 128)
    options: dict[str, Any] = {"causal": True, "window": (window - 1, 0)}
    peers: dict[str, Call] = {"no window": lambda: attention(*inputs, causal=True)}
    return Contest(lambda: attention(*inputs, **options), peers, lambda out: _last_head_error(out, inputs, **options))


def packed(device: torch.device, lengths: tuple[int, ...] = MIXED_LENGTHS, H: int = 32, D: int = 128) -> Contest:
    """The even batch has as many tokens, and about as much work for each."""
    total, squares = sum(lengths), sum(length**2 for length in lengths)
    inputs, count = _inputs(device, 1, H, H // 4, total, total, D), round(total**2 / squares)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    even = _inputs(device, count, H, H // 4, total // count, total // count, D)
    return Contest(
        lambda: attention(*(x[0] for x in inputs), causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets),
        {"even batch": lambda: attention(*even, causal=True)},
        lambda out: _last_head_error(out[None, -lengths[-1] :], [x[:, -lengths[-1] :] for x in inputs], causal=True),
        operations=2 * H * squares * D,
        peer_work={"even batch": count * (total // count) ** 2 / squares},
    )


def merge(device: torch.device, parts: int, T: int, H: int = 32, D: int = 128) -> Contest:
    outs: Any = torch.randn(parts, T, H, D, dtype=BF16, device=device)
    lses: Any = torch.randn(parts, H, T, device=device)

    def error(out: torch.Tensor) -> float:
        some = sample(T, device)
        own = outs[:, some], lses[..., some]
        truth = reference.merge_attention(*(x.double() for x in own))[0]
        return error_share(out[some], truth, reference.merge_attention(*own)[0])

    return Contest(
        lambda: merge_attention(outs, lses)[0],
        {"copy": copy_of(outs)},
        error,
        moved_bytes=outs.nbytes + outs[0].nbytes,
        peer_work={"copy": 2 * parts / (parts + 1)},
    )


def host_time(device: torch.device) -> Contest:
    inputs = _inputs(device, 1, 2, 2, 16, 16, 64)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    return on_the_host(_contest(inputs, causal=True), lambda: scaled_dot_product_attention(q, k, v, is_causal=True))


def host_time_with_gradients(device: torch.device) -> Contest:
    inputs = [x.requires_grad_() for x in _inputs(device, 1, 2, 2, 16, 16, 64)]
    by_head = [x.detach().transpose(1, 2).requires_grad_() for x in inputs]

    def both_passes(out: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        torch.autograd.grad(out, inputs, out)
        return out

    contest = _contest(inputs, causal=True)
    return on_the_host(
        dataclasses.replace(contest, ours=lambda: both_passes(contest.ours(), inputs)),
        lambda: both_passes(scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=True), by_head),
        rounds=11,
    )


def host_time_of_new_lengths(device: torch.device, longest: int = 1536) -> Contest:
    """As in generation, k and v are copied at each call. No length comes back within a thousand."""
    q, k, v = inputs = _inputs(device, 1, 32, 8, 1, longest, 128)
    lengths, by_head = itertools.cycle(range(longest, longest // 3, -1)), [x.transpose(1, 2) for x in inputs]

    def ours() -> torch.Tensor:
        keys = next(lengths)
        return attention(q, k[:, :keys].clone(), v[:, :keys].clone())

    def peer() -> torch.Tensor:
        keys = next(lengths)
        k, v = by_head[1][:, :, :keys].clone(), by_head[2][:, :, :keys].clone()
        return scaled_dot_product_attention(by_head[0], k, v, enable_gqa=True)

    contest = on_the_host(dataclasses.replace(_contest(inputs), ours=ours), peer)
    return dataclasses.replace(contest, timer=sdpa_kernel(SDPBackend.FLASH_ATTENTION)(contest.timer))


SHAPES = (
    (16, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 128, True),
    (2, 32, 8, 8192, 128, True),
    (4, 16, 16, 4096, 128, False),
)
DECODE_SHAPES = ((1, 32768), (32, 4096))


def _rows(table: str, set_up: Callable[..., Contest], **extra: Any) -> list[Row]:
    return [
        Row(
            table,
            f"B{B} H{H} Hkv{Hkv} T{T} D{D} {'causal' if causal else 'full'}",
            functools.partial(set_up, B=B, H=H, Hkv=Hkv, T=T, D=D, causal=causal, **extra),
        )
        for B, H, Hkv, T, D, causal in SHAPES
    ]


ROWS = [
    *_rows("attention forward", forward),
    *_rows("attention backward", backward),
    *(
        Row(table, f"B{B} H32 Hkv8 Tk{Tk} D128", functools.partial(decode, B=B, Tk=Tk, page_size=page_size))
        for table, page_size in (("decode", 0), ("decode, pages of 16", 16))
        for B, Tk in DECODE_SHAPES
    ),
    Row("attention in a window", "1024 of T16384", functools.partial(windowed, T=16384, window=1024)),
    Row("packed attention", "16 sequences of 15 to 8000", packed),
    *(
        Row("merge_attention", f"{parts} parts of T8192 H32 D128", functools.partial(merge, parts=parts, T=8192))
        for parts in (2, 8)
    ),
    *_rows("attention forward, mma lowering", held_back, config={"lowering": "mma"}),
    *_rows(
        "attention forward, no async copies, 64 KiB", held_back, config={"async_copy": False, "shared_limit": 65536}
    ),
    Row("host time", "attention B1 H2 T16 D64", host_time),
    Row("host time", "the same, forward and backward", host_time_with_gradients),
    Row("host time", "decode, a new length at each call", host_time_of_new_lengths),
]


def random_row(chance: random.Random) -> Row:
    H, Hkv = chance.choice(HEADS)
    heads = {"H": H, "Hkv": Hkv, "D": chance.choice((64, 64, 80, 96, 128, 128, 128, 256))}
    kind = chance.choice(("forward", "backward", "decode"))
    if kind == "decode":
        Tk = random_size(chance, 512, 65536)
        return row_of("decode", decode, {"B": random_size(chance, 1, min(2**17 // Tk, 128)), "Tk": Tk, **heads})
    T = random_size(chance, 256, 8192)
    shape = {"B": random_size(chance, 1, 2**14 // T), "T": T, **heads, "causal": chance.random() < 0.75}
    return row_of(f"attention {kind}", {"forward": forward, "backward": backward}[kind], shape)


def _tuned_shapes(contest: Callable[..., Contest], D: int) -> list[SetUp]:
    shapes = ({"B": 8, "T": 1500, "causal": True}, {"B": 2, "T": 3072, "causal": False})
    return [functools.partial(contest, H=16, Hkv=4, D=D, **shape) for shape in shapes]


WORKLOADS = [
    Workload(f"attention {name}", f"attention {name}, D={D}", _tuned_shapes(contest, D))
    for name, contest in (("forward", forward), ("backward", backward))
    for D in (64, 128)
]
