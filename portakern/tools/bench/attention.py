"""Attention beside its peers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from portakern import reference
from portakern.ops.attention import attention
from portakern.ops.attention.merge import merge_attention
from portakern.runtime import settings
from portakern.suite.accuracy import error_share
from portakern.tools.bench.attention_peers import peers
from portakern.tools.bench.measure import Call, Contest, Row, SetUp, Workload, copy_of, on_the_host, sample
from portakern.tools.bench.random_shapes import HEADS, random_size, row_of

BF16 = torch.bfloat16
MIXED_LENGTHS = (8000, 37, 1200, 300, 4500, 90, 2048, 700, 6100, 15, 950, 3300, 128, 2600, 410, 2390)


def _inputs(
    device: torch.device, B: int, H: int, Hkv: int, Tq: int, Tk: int, D: int, Dv: int = 0, dtype: torch.dtype = BF16
) -> list[torch.Tensor]:
    shapes = (Tq, H, D), (Tk, Hkv, D), (Tk, Hkv, Dv or D)
    return [torch.randn(B, *shape, dtype=dtype, device=device) for shape in shapes]


def _last_head_error(out: torch.Tensor, inputs: list[torch.Tensor], **options: Any) -> float:
    head = [x[-1:, :, -1:] for x in inputs]
    truth = reference.attention(*(x.double() for x in head), **options)
    return error_share(out[-1:, :, -1:], truth, reference.attention(*head, **options))


def _contest(inputs: list[torch.Tensor], **options: Any) -> Contest:
    others: dict[str, Call] = {name: functools.partial(f, *inputs, **options) for name, f in peers(BF16).items()}
    return Contest(lambda: attention(*inputs, **options), others, lambda out: _last_head_error(out, inputs, **options))


class _Layer:
    """Self-attention over T tokens. A `bias` is an additive mask of [1, H, T, T]."""

    def __init__(
        self, device: torch.device, B: int, H: int, Hkv: int, T: int, D: int, causal: bool, Dv: int = 0,
        floats: str = "bf16", bias: bool = False, dropout_p: float = 0.0,
    ) -> None:  # fmt: skip
        self.inputs = _inputs(device, B, H, Hkv, T, T, D, Dv, BF16 if floats == "bf16" else torch.float32)
        mask = torch.randn(1, H, T, T, dtype=self.inputs[0].dtype, device=device) if bias else None
        self.options: dict[str, Any] = {"causal": causal}
        self.options |= ({"mask": mask} if bias else {}) | ({"dropout_p": dropout_p} if dropout_p else {})
        self.peers = peers(self.inputs[0].dtype, **self.options)
        self.pairs = B * H * T * T / (2 if causal else 1)
        self._precision = "high" if floats == "tf32" else "highest"

    def run(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(self._precision)
        try:
            return function(*args, **options)
        finally:
            torch.set_float32_matmul_precision(before)

    def attend(self, function: Callable[..., Any], **more: Any) -> Any:
        if "dropout_p" in self.options:
            torch.manual_seed(0)
        return self.run(function, *self.inputs, **self.options, **more)

    def checked(self, x: torch.Tensor) -> torch.Tensor:
        """One sequence's group of heads: the last, or with dropout the first, as its mask goes by their numbers."""
        heads = x.shape[2] // self.inputs[1].shape[2]
        return x[:1, :, :heads] if "dropout_p" in self.options else x[-1:, :, -heads:]

    def expected(self, dtype: torch.dtype, upstream: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        """That part of the twin's output, or with `upstream` of its gradients."""
        leaves = [self.checked(x).detach().to(dtype).requires_grad_(upstream is not None) for x in self.inputs]
        options = dict(self.options)
        if "mask" in options:
            options["mask"] = self.checked(options["mask"].transpose(1, 2)).transpose(1, 2).to(dtype)
        torch.manual_seed(0)
        out = self.run(reference.attention, *leaves, **options)
        if upstream is None:
            return (out,)
        return self.run(torch.autograd.grad, out, leaves, self.checked(upstream).to(dtype))

    def error(self, results: Sequence[torch.Tensor], upstream: torch.Tensor | None = None) -> float:
        expected = (self.expected(dtype, upstream) for dtype in (torch.float64, self.inputs[0].dtype))
        compared = zip(map(self.checked, results), *expected, strict=True)
        return max(error_share(ours, truth, usual, 2 if upstream is None else 3) for ours, truth, usual in compared)


def forward(device: torch.device, *sizes: Any, **shape: Any) -> Contest:
    layer = _Layer(device, *sizes, **shape)
    _, k, v = layer.inputs
    others: dict[str, Call] = {name: functools.partial(layer.attend, peer) for name, peer in layer.peers.items()}
    operations = 2 * layer.pairs * (k.shape[-1] + v.shape[-1])
    return Contest(lambda: layer.attend(attention), others, lambda out: layer.error([out]), operations=operations)


def held_back(device: torch.device, config: dict[str, Any], **shape: Any) -> Contest:
    contest = forward(device, **shape)

    def ours() -> Any:
        with settings.config(**config):
            return contest.ours()

    return dataclasses.replace(contest, ours=ours, peers={"FA-2": contest.peers["FA-2"]})


def backward(device: torch.device, *sizes: Any, deterministic: bool = False, **shape: Any) -> Contest:
    """The peers are never deterministic."""
    layer = _Layer(device, *sizes, **shape)
    q, k, v = (x.requires_grad_() for x in layer.inputs)
    upstream = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=device)

    def differentiating(attend: Callable[..., torch.Tensor], **more: Any) -> Call:
        out = functools.cache(lambda: layer.attend(attend, **more))
        return lambda: layer.run(torch.autograd.grad, out(), layer.inputs, upstream, retain_graph=True)

    return Contest(
        differentiating(attention, deterministic=deterministic),
        {name: differentiating(peer) for name, peer in layer.peers.items()},
        lambda gradients: layer.error(gradients, upstream),
        operations=2 * layer.pairs * (3 * k.shape[-1] + 2 * v.shape[-1]),
    )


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
_USUAL = {"B": 4, "H": 16, "Hkv": 16, "T": 4096, "D": 128, "causal": True}
_GPT2 = {"B": 16, "H": 12, "Hkv": 12, "T": 1024, "D": 64, "causal": True}
OTHER_CASES: tuple[tuple[str, dict[str, Any], tuple[Callable[..., Contest], ...]], ...] = (
    ("B2 H32 T4096 D192 Dv128 causal", {**_USUAL, "B": 2, "H": 32, "Hkv": 32, "D": 192, "Dv": 128}, (backward,)),
    ("B2 H16 Hkv8 T4096 D256 causal", {**_USUAL, "B": 2, "Hkv": 8, "D": 256}, (backward,)),
    ("B3 H28 Hkv4 T3000 D128 causal", {**_USUAL, "B": 3, "H": 28, "Hkv": 4, "T": 3000}, (backward,)),
    ("B4 H16 T4096 D128, a bias of [1,H,T,T]", {**_USUAL, "causal": False, "bias": True}, (forward, backward)),
    ("B4 H16 T4096 D128 causal, dropout 0.1", {**_USUAL, "dropout_p": 0.1}, (backward,)),
    ("B4 H16 T4096 D128 causal, deterministic", {**_USUAL, "deterministic": True}, (backward,)),
    ("B256 H12 T197 D64", {**_GPT2, "B": 256, "T": 197, "causal": False}, (forward,)),
    ("B32 H16 T729 D72", {**_USUAL, "B": 32, "T": 729, "D": 72, "causal": False}, (forward,)),
    *((f"B16 H12 T1024 D64 causal, {x}", {**_GPT2, "floats": x}, (forward, backward)) for x in ("fp32", "tf32")),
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
        Row(f"attention {contest.__name__}, other cases", label, functools.partial(contest, **shape))
        for label, shape, contests in OTHER_CASES
        for contest in contests
    ),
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
    shape: dict[str, Any] = {"B": random_size(chance, 1, 2**14 // T), "T": T, **heads, "causal": chance.random() < 0.75}
    unusual: tuple[dict[str, Any], ...] = (
        {"D": 192, "Dv": 128},
        {"dropout_p": 0.1},
        {"bias": True, "causal": False, "T": min(T, 2048)},
        *({"floats": floats, "D": min(shape["D"], 128)} for floats in ("fp32", "tf32")),
    )
    shape |= chance.choice(unusual) if chance.random() < 0.4 else {}
    return row_of(f"attention {kind}", {"forward": forward, "backward": backward}[kind], shape)


def _tuned_shapes(contest: Callable[..., Contest], D: int) -> list[SetUp]:
    shapes = ({"B": 8, "T": 1500, "causal": True}, {"B": 2, "T": 3072, "causal": False})
    return [functools.partial(contest, H=16, Hkv=4, D=D, **shape) for shape in shapes]


WORKLOADS = [
    Workload(f"attention {name}", f"attention {name}, D={D}", _tuned_shapes(contest, D))
    for name, contest in (("forward", forward), ("backward", backward))
    for D in (64, 128)
]
