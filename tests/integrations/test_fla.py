"""FLA's real code with our ops in it. With no GPU, TRITON_INTERPRET=1 runs its Triton kernels on the CPU."""

import inspect
import os
import sys

import pytest
import torch

import portakern as pk
from portakern.integrations import fla as integration
from portakern.suite.accuracy import error_share
from portakern.tools.bench import gated_delta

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


@pytest.fixture
def rules(monkeypatch):
    """The shape of each v that our gated delta rule is given."""
    shapes = []
    monkeypatch.setattr(
        integration, "gated_delta_rule", lambda *x, **rest: shapes.append(x[2].shape) or pk.gated_delta_rule(*x, **rest)
    )
    return shapes


@pytest.fixture
def backward(fla):
    """FLA refuses its backward pass on Hopper with some Tritons."""
    from fla import utils

    return not (utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1)


def layer(device, tokens=80, size=32):
    """With keys that are much alike, so that the inverse matters."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, 2, size, device=device)
    q, k = (torch.nn.functional.normalize(x[:, :, :1], dim=-1).half() for x in (q, k + 3))
    g, beta = torch.rand(2, 1, tokens, 2, device=device)
    return {"q": q, "k": k, "v": v.half(), "g": -g / 20, "beta": beta}


def options_of_a_model(device, size=32):
    return {
        "initial_state": torch.randn(2, 2, size, size, device=device), "output_final_state": True, "scale": 0.3,
        "cu_seqlens": torch.tensor([0, 9, 80], device=device), "state_v_first": True, "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "use_gate_in_kernel": True, "chunk_size": 64,
        "A_log": torch.tensor([-3.0, -2.0], device=device), "dt_bias": torch.tensor([0.5, -1.0], device=device),
    }  # fmt: skip


@pytest.mark.parametrize("has_options", [False, True])
def test_flas_gated_delta_rule_becomes_ours(device, fla, rules, backward, monkeypatch, has_options):
    given = layer(device) | (options_of_a_model(device) if has_options else {})
    learnt = [name for name, x in given.items() if torch.is_tensor(x) and x.is_floating_point()]

    def results(cast=lambda x: x):
        leaves = {name: cast(given[name]).detach().requires_grad_(backward) for name in learnt}
        outs = [x for x in function(**given | leaves) if x is not None]
        upstream = [torch.arange(x.numel(), device=device).sin().half().to(x.dtype).view(x.shape) for x in outs]
        gradients = torch.autograd.grad(outs, list(leaves.values()), upstream) if backward else ()
        return [x.detach() for x in (*outs, *gradients)]

    function = fla.chunk_gated_delta_rule
    stock = results()
    assert rules == []
    integration.register()
    ours = results()
    assert rules == [(1, 80, 2, 32)]

    function = integration.chunk_gated_delta_rule
    monkeypatch.setattr(integration, "gated_delta_rule", pk.reference.gated_delta_rule)
    for mine, truth, theirs in zip(ours, results(torch.Tensor.double), stock, strict=True):
        assert (theirs - truth).norm() < 0.02 * truth.norm(), "FLA means something else by these options"
        assert mine.dtype == theirs.dtype
        assert (mine - truth).norm() <= 2 * (theirs - truth).norm()


def test_fla_keeps_the_calls_that_we_cannot_take(device, fla, rules):
    given = layer(device, tokens=8)
    stock = fla.chunk_gated_delta_rule(**given)[0]
    integration.register()
    assert torch.equal(fla.chunk_gated_delta_rule(**given, a_later_option=1)[0], stock)
    assert rules == []
    fla.chunk_gated_delta_rule(*given.values(), None, None, False, False, False, False, False, None, None, None, None)
    assert len(rules) == 1


def test_an_option_that_we_lack_is_not_ignored(device):
    with pytest.raises(NotImplementedError, match="cannot take cp_context"):
        integration.chunk_gated_delta_rule(**layer(device), cp_context=object())


def test_the_benchmarks_peers_compute_the_same(device, fla):
    sizes = {"B": 1, "H": 1, "D": 32, "dtype": torch.float16}
    contest = gated_delta.forward(device, T=80, **sizes)
    out = contest.ours()
    assert contest.error_share(out) <= 1 < contest.error_share(out * 1.02)
    torch.testing.assert_close(contest.peers["FLA"]()[0], out, atol=1e-3, rtol=0)
    contest = gated_delta.one_token(device, **sizes)
    torch.testing.assert_close(contest.peers["FLA"](), contest.ours(), atol=1e-3, rtol=0)
