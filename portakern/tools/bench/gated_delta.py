"""FLA's chunked gated delta rule with our inverse in it, beside the same call as FLA ships it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

from portakern.integrations import fla
from portakern.suite.accuracy import error_share
from portakern.tools.bench import timing
from portakern.tools.bench.measure import Call, Contest, Row, UnavailableError

_CHECKED_TOKENS = 256  # the recurrence takes a step for each


@contextmanager
def _registered() -> Iterator[None]:
    fla.register()
    try:
        yield
    finally:
        fla.unregister()


def layer(
    device: torch.device, backward: bool, B: int = 4, T: int = 8192, H: int = 32, D: int = 128,
    dtype: torch.dtype = torch.bfloat16,
) -> Contest:  # fmt: skip
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    q, k, v, upstream = (torch.randn(B, T, H, D, dtype=dtype, device=device) for _ in range(4))
    decay, strength = torch.randn(2, B, T, H, device=device)
    inputs = {"q": normalize(q, dim=-1), "k": normalize(k, dim=-1), "v": v}
    inputs |= {"g": logsigmoid(decay + 4), "beta": strength.sigmoid().to(dtype)}
    leaves = [x.requires_grad_(backward) for x in inputs.values()]

    def stock() -> torch.Tensor:
        out = chunk_gated_delta_rule(**inputs)[0]
        if backward:
            torch.autograd.grad(out, leaves, upstream)
        return out.detach()

    def ours() -> torch.Tensor:
        with _registered():
            return stock()

    def timer(call: Call, device: torch.device) -> float:
        with _registered() if call is ours else nullcontext():  # registering is no part of the call
            return timing.microseconds(stock, device)

    def error(out: torch.Tensor) -> float:
        def first(x: torch.Tensor) -> Any:
            return x.detach()[-1:, :_CHECKED_TOKENS]

        truth = naive_recurrent_gated_delta_rule(**{name: first(x).float() for name, x in inputs.items()})[0]
        return error_share(first(out), truth, first(stock()))

    fla.unregister()
    try:
        stock()  # with nothing of ours in it
    except RuntimeError as refusal:  # as its backward pass does on Hopper with Triton 3.4 to 3.7.0
        raise UnavailableError(f"FLA itself fails here: {refusal}") from refusal
    return Contest(ours, {"FLA": stock}, error, timer=timer)


ROWS = [
    Row("FLA's gated delta rule", f"B4 T8192 H32 D128 bf16, {passes}", functools.partial(layer, backward=backward))
    for backward, passes in ((False, "forward"), (True, "forward and backward"))
]
