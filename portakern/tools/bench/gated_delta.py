"""The gated delta rule, beside Flash Linear Attention's."""

from __future__ import annotations

import copy
import functools
import random
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import logsigmoid, normalize

from portakern import reference
from portakern.integrations import transformers as hf
from portakern.ops.delta_rule import gated_delta_rule
from portakern.suite.accuracy import error_share
from portakern.suite.case import widened
from portakern.tools.bench.measure import Call, Contest, Row, copy_of
from portakern.tools.bench.random_shapes import random_size, row_of

_CHECKED_TOKENS = 256  # the recurrence takes a step for each


def inputs(device: torch.device, B: int, T: int, H: int, D: int, dtype: torch.dtype) -> list[torch.Tensor]:
    q, k, v = (torch.randn(B, T, H, D, dtype=dtype, device=device) for _ in range(3))
    decay, strength = torch.randn(2, B, T, H, device=device)
    return [normalize(q, dim=-1), normalize(k, dim=-1), v, logsigmoid(decay + 4), strength.sigmoid().to(dtype)]


def _fla(name: str, *given: Any, **options: Any) -> Any:
    from fla.ops import gated_delta_rule as theirs

    return getattr(theirs, name)(*given[:3], g=given[3], beta=given[4], **options)


def _start(x: torch.Tensor) -> torch.Tensor:
    """Of the last sequence's last head."""
    return x.detach()[-1:, :_CHECKED_TOKENS, -1:]


def _operations(B: int, T: int, H: int, D: int) -> float:
    """The recurrence's three products with the state."""
    return 6.0 * B * T * H * D * D


def forward(device: torch.device, B: int, T: int, H: int, D: int = 128, dtype: torch.dtype = torch.bfloat16) -> Contest:
    given = inputs(device, B, T, H, D, dtype)
    start = [_start(x) for x in given]
    truth, baseline = (reference.gated_delta_rule(*x) for x in (widened(start), start))
    return Contest(
        lambda: gated_delta_rule(*given), {"FLA": lambda: _fla("chunk_gated_delta_rule", *given)},
        lambda out: error_share(_start(out), truth, baseline), _operations(B, T, H, D), weighs=True,
    )  # fmt: skip


def backward(
    device: torch.device, B: int, T: int, H: int, D: int = 128, dtype: torch.dtype = torch.bfloat16
) -> Contest:
    given = [x.requires_grad_() for x in inputs(device, B, T, H, D, dtype)]
    upstream = torch.randn_like(given[2])
    upstream[-1, _CHECKED_TOKENS:, -1] = 0  # so that the start's gradients depend on the start alone

    def gradients_of(function: Any, leaves: list[torch.Tensor], dout: torch.Tensor) -> Call:
        out = functools.cache(lambda: function(*leaves))
        return lambda: torch.autograd.grad(out(), leaves, dout, retain_graph=True)

    *start, dout = (_start(x) for x in (*given, upstream))
    truth, baseline = (
        gradients_of(reference.gated_delta_rule, [x.detach().requires_grad_() for x in leaves], dy)()
        for leaves, dy in (widened((start, dout)), (start, dout))
    )
    peers = {
        "FLA": gradients_of(lambda *x: _fla("chunk_gated_delta_rule", *x)[0], given, upstream),
        "FLA's forward": lambda: _fla("chunk_gated_delta_rule", *(x.detach() for x in given)),
    }
    return Contest(
        gradients_of(gated_delta_rule, given, upstream), peers,
        lambda ours: max(error_share(_start(x), y, z, 3) for x, y, z in zip(ours, truth, baseline, strict=True)),
        2 * _operations(B, T, H, D),
    )  # fmt: skip


def one_token(device: torch.device, B: int, H: int, D: int = 128, dtype: torch.dtype = torch.bfloat16) -> Contest:
    given, state = inputs(device, B, 1, H, D, dtype), torch.randn(B, H, D, D, device=device)
    *last, last_state = (x[-1:] for x in (*given, state))
    truth, baseline = (
        reference.gated_delta_rule(*x, initial_state=s, return_state=True)
        for x, s in (widened((last, last_state)), (last, last_state))
    )
    peers = {
        "FLA": lambda: _fla("fused_recurrent_gated_delta_rule", *given, initial_state=state, output_final_state=True),
        "copy": copy_of(state),
    }
    return Contest(
        lambda: gated_delta_rule(*given, initial_state=state, return_state=True), peers,
        lambda ours: max(error_share(x[-1:], *rest) for x, *rest in zip(ours, truth, baseline, strict=True)),
        moved_bytes=2 * state.nbytes,
    )  # fmt: skip


def layer(device: torch.device, learns: bool, B: int = 1, T: int = 8192, **sizes: int) -> Contest:
    """One of Qwen3.5-9B's linear-attention layers, in a model that has little else.

    It is judged beside itself with the rule's twin, since the stock layer may use FLA, which may refuse.
    """
    import transformers

    from portakern.integrations.transformers import linear_attention

    hf.register()
    sizes = {"hidden_size": 4096, "linear_num_key_heads": 16, "linear_num_value_heads": 32} | sizes
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        intermediate_size=8,
        vocab_size=8,
        **sizes,
    )
    with torch.device(device):
        stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).requires_grad_(learns)
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation(hf.NAME)
    x, upstream = torch.randn(2, B, T, config.hidden_size, dtype=torch.bfloat16, device=device)

    def call(model: Any) -> list[torch.Tensor]:
        """The result, and then the input's gradient, which depends on all of the rule's."""
        tokens = x.to(model.dtype).detach().requires_grad_(learns)
        out = model(inputs_embeds=tokens, use_cache=False).last_hidden_state
        if not learns:
            return [out]
        return [out.detach(), torch.autograd.grad(out, [tokens, *model.layers.parameters()], upstream.to(out))[0]]

    with mock.patch.object(linear_attention, "gated_delta_rule", reference.gated_delta_rule):
        truth, baseline = call(copy.deepcopy(ours).float()), call(ours)

    def error(results: list[torch.Tensor]) -> float:
        return max(map(error_share, results, truth, baseline, (2, 3)))

    return Contest(lambda: call(ours), {"Transformers": lambda: call(stock)}, error)


def _row(kind: str, set_up: Any, **sizes: int) -> Row:
    shape = " ".join(f"{letter}{size}" for letter, size in sizes.items())
    return Row("gated delta rule", f"{kind}, {shape} D128 bf16", functools.partial(set_up, **sizes))


LAYER_ROWS = [
    Row("Qwen3.5's linear attention", f"B1 T8192 bf16, {passes}", functools.partial(layer, learns=learns))
    for learns, passes in ((False, "forward"), (True, "forward and backward"))
]
ROWS = [
    _row("forward", forward, B=4, T=8192, H=32),
    _row("forward", forward, B=1, T=32768, H=32),
    _row("forward", forward, B=1, T=8192, H=16),
    _row("backward", backward, B=4, T=8192, H=32),
    _row("one token", one_token, B=64, H=32),
    *LAYER_ROWS,
]


def random_row(chance: random.Random) -> Row:
    T = random_size(chance, 512, 16384)
    sizes = {"B": random_size(chance, 1, 2**15 // T), "T": T, "H": chance.choice((8, 16, 32, 48, 64))}
    return row_of("gated delta rule", forward, sizes | {"D": chance.choice((64, 128, 128, 128, 256))})
