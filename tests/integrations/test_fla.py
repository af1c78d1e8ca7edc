"""FLA's real code with our inverse in it. With no GPU, TRITON_INTERPRET=1 runs its Triton kernels on the CPU."""

import inspect
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import portakern as pk
from portakern.integrations import fla as integration
from portakern.suite.accuracy import error_share
from portakern.tools.bench import gated_delta, measure, timing

INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def fla(device, monkeypatch):
    if (device.type == "cpu") != INTERPRETS:
        pytest.skip("FLA runs on a GPU, or on the CPU with TRITON_INTERPRET=1")
    language, ops = pytest.importorskip("triton.language"), pytest.importorskip("fla.ops")
    if INTERPRETS:
        # There is no GPU to time configurations on, so the first wins. And a loop's counter is a Triton scalar in
        # a compiled kernel, but would be a Python int here.
        def counting(*bounds):
            return (language.full([], n, language.int32) for n in range(*bounds))

        monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0] * 3)
        monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", counting, raising=False)
    yield ops
    integration.unregister()


@pytest.fixture
def inversions(monkeypatch):
    """The shape of each input to our inverse."""
    shapes = []
    monkeypatch.setattr(
        integration, "chunked_inverse", lambda a, **rest: shapes.append(a.shape) or pk.chunked_inverse(a, **rest)
    )
    return shapes


def require_inverse(x, a, cu_seqlens):
    truth, baseline = (pk.reference.chunked_inverse(y, layout="bsnd", cu_seqlens=cu_seqlens) for y in (a.double(), a))
    assert error_share(x, truth, baseline, factor=4) <= 1


def test_solve_tril(device):
    a, cu_seqlens = torch.randn(1, 40, 2, 16, device=device) / 4, torch.tensor([0, 3, 40], device=device)
    require_inverse(integration.solve_tril(A=a, cu_seqlens=cu_seqlens, chunk_indices=None), a, cu_seqlens)
    assert integration.solve_tril(a.half()).dtype == torch.float32
    assert integration.solve_tril(a.half(), output_dtype=None).dtype == torch.float16


def test_a_missing_fla_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.backends", None)
    with pytest.raises(ImportError, match="`fla` extra"):
        integration.register()


def test_flas_solve_tril_becomes_ours(device, fla, inversions):
    theirs = fla.utils.solve_tril
    ours_take, theirs_take = (inspect.signature(f).parameters.values() for f in (integration.solve_tril, theirs))
    assert [(p.name, p.default) for p in ours_take][: len(theirs_take)] == [(p.name, p.default) for p in theirs_take]

    a = (torch.randn(2, 2, 16, 16, device=device) / 4).tril(-1).transpose(1, 2).contiguous()
    integration.register()
    integration.register()
    require_inverse(theirs(a), a, None)
    integration.unregister()
    theirs(a)
    assert inversions == [a.shape]


@pytest.fixture(params=[False, True], ids=["forward", "both passes"])
def backward(request, fla):
    from fla import utils

    if request.param and utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1:
        pytest.skip("FLA refuses its backward pass on Hopper with this Triton")
    return request.param


@pytest.mark.parametrize("packed", [False, True])
def test_the_default_gated_delta_rule_runs_our_inverse(device, fla, inversions, backward, packed):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    torch.manual_seed(0)
    tokens, size, dtype = 80, 64, torch.float16
    q, k, v, upstream = torch.randn(4, 1, tokens, 2, size, device=device)
    inputs = {
        "q": torch.nn.functional.normalize(q, dim=-1).to(dtype),
        "k": torch.nn.functional.normalize(k + 1, dim=-1).to(dtype),  # alike, so that the inverse matters
        "v": v.to(dtype),
        "g": -torch.rand(1, tokens, 2, device=device) / 20,
        "beta": torch.rand(1, tokens, 2, device=device).to(dtype),
    }
    cu_seqlens = torch.tensor([0, 9, tokens], device=device) if packed else None

    def chunked(**leaves):
        return fla.chunk_gated_delta_rule(**leaves, cu_seqlens=cu_seqlens)[0]

    def recurrent(**leaves):
        parts = [slice(0, 9), slice(9, None)] if packed else [slice(None)]
        outs = [naive_recurrent_gated_delta_rule(**{name: x[:, p] for name, x in leaves.items()})[0] for p in parts]
        return torch.cat(outs, 1)

    def results(function, cast=lambda x: x):
        leaves = {name: cast(x).detach().requires_grad_() for name, x in inputs.items()}
        out = function(**leaves)
        if not backward:
            return (out.detach(),)
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), upstream.to(dtype).to(out.dtype))

    truth, stock = results(recurrent, torch.Tensor.float), results(chunked)
    assert inversions == []
    integration.register()
    ours = results(chunked)
    assert inversions == [(1, tokens, 2, 64)]
    for three in zip(ours, truth, stock, strict=True):
        assert error_share(*three) <= 1


def test_the_benchmarks_row(device, fla, inversions, backward):
    contest = gated_delta.layer(device, backward=backward, B=1, T=80, H=1, D=64, dtype=torch.float16)
    out = contest.ours()
    assert contest.error_share(out) <= 1 < contest.error_share(out * 1.02)
    contest.peers["FLA"]()
    assert len(inversions) == 1


@pytest.fixture
def row(monkeypatch):
    """The benchmark's row on a stand-in for FLA, which notes what is done to it, and fails when it is told to."""
    state = SimpleNamespace(events=[], side="FLA", fails=None)

    def rule(v, **_):
        state.events.append(state.side)
        if state.fails == state.side:
            raise RuntimeError("a fault")
        return v, None

    def register():
        state.events.append("register")
        state.side = "ours"

    def timer(call, device):
        state.events.append("start")
        call()
        return 1.0

    module = SimpleNamespace(chunk_gated_delta_rule=rule, naive_recurrent_gated_delta_rule=lambda v, **_: (v, None))
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule", "fla.ops.gated_delta_rule.naive"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(integration, "register", register)
    monkeypatch.setattr(integration, "unregister", lambda: setattr(state, "side", "FLA"))
    monkeypatch.setattr(timing, "microseconds", timer)
    small = measure.Row("", "", lambda device: gated_delta.layer(device, backward=False, B=1, T=4, H=1, D=4))
    state.measure = lambda: measure.measure(small, torch.device("cpu"))
    return state


def test_registering_is_not_timed(row):
    row.measure()
    assert row.events[-5:] == ["register", "start", "ours", "start", "FLA"]


def test_a_fault_of_flas_skips_the_row_and_one_of_ours_does_not(row):
    row.fails = "FLA"
    assert row.measure().skipped == "FLA itself fails here: a fault"
    row.fails = "ours"
    with pytest.raises(RuntimeError, match="a fault"):
        row.measure()
