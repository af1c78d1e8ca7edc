"""The gated delta rule's arguments, memory, tile rule and registers. Its numbers are the suite's."""

import itertools

import numpy
import pytest
import torch
from toolchains import require_inspection, require_rocwmma

import portakern as pk
from portakern import inspection, suite
from portakern.ops.checks import FLOATS
from portakern.ops.delta_rule.family import layer
from portakern.ops.family import Example, Gpu, kernels_of
from portakern.runtime import targets
from portakern.suite import delta_rule as cases
from portakern.suite.case import Trial


def arguments(T=9, device="cpu", **changes):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, T, heads, 8, device=device) for heads in (2, 2, 4))
    g, beta = torch.rand(2, 1, T, 4, device=device)
    return {"q": q, "k": k, "v": v, "g": -g, "beta": beta, "normalize_qk": True} | changes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.zeros(1, 9, 2, 8).double()}, TypeError, r"cast it with q.float\(\)"),
        ({"v": torch.zeros(1, 9, 4, 8).half()}, TypeError, "v must have dtype torch.float32"),
        ({"k": None}, TypeError, "k must be a torch tensor"),
        ({"beta": None}, TypeError, "beta must be a torch tensor"),
        ({"g": 0.5}, TypeError, "g must be a torch tensor"),
        ({"k": torch.zeros(1, 9, 1, 8)}, ValueError, r"k must have shape \[B, T, Hk, D\]=\[1, 9, 2, 8\]"),
        ({"v": torch.zeros(1, 8, 4, 8)}, ValueError, "v must have shape"),
        ({"v": torch.zeros(1, 9, 3, 8)}, ValueError, "3 heads must be a multiple of the 2"),
        ({"v": torch.zeros(1, 9, 4, 257)}, ValueError, "at most 256, got 257"),
        ({"g": torch.zeros(1, 9, 2)}, ValueError, r"g must have shape \[B, T, H\]"),
        ({"initial_state": torch.zeros(1, 4, 8, 8).half()}, TypeError, "initial_state must have dtype torch.float32"),
        ({"initial_state": torch.zeros(1, 4, 8, 8), "cu_seqlens": torch.tensor([0, 1, 9])}, ValueError, r"\[2, 4, 8"),
        ({"cu_seqlens": torch.zeros(0, dtype=torch.int32)}, ValueError, r"cu_seqlens must have shape \[n \+ 1\]"),
        ({"scale": float("nan")}, ValueError, "scale must be a finite number"),
        ({"return_state": "yes"}, TypeError, "return_state must be True or False"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        pk.gated_delta_rule(**arguments(**changes))


def test_the_reference_is_the_recurrence_that_the_manual_gives():
    q, k, v, g, beta, _ = (x.double()[0] if torch.is_tensor(x) else x for x in arguments(T=70).values())
    state, outs = torch.zeros(8, 8).double(), []
    for t in range(70):
        query, key = (x[t, 1] / (x[t, 1].square().sum() + 1e-6).sqrt() for x in (q, k))
        state = g[t, 2].exp() * state
        state = state + torch.outer(key, beta[t, 2] * (v[t, 2] - state.T @ key))
        outs.append(8**-0.5 * state.T @ query)
    for dtype in (torch.float64, torch.float32):
        given = (x[None].to(dtype) for x in (q, k, v, g, beta))
        out, last = pk.reference.gated_delta_rule(*given, normalize_qk=True, return_state=True)
        torch.testing.assert_close((out[0, :, 2], last[0, 2]), (torch.stack(outs).to(dtype), state.to(dtype)))


def test_arrays_give_arrays():
    given = arguments(return_state=True)
    results = pk.gated_delta_rule(**{name: x.numpy() if torch.is_tensor(x) else x for name, x in given.items()})
    for array, tensor in zip(results, pk.gated_delta_rule(**given), strict=True):
        assert type(array) is numpy.ndarray
        assert numpy.array_equal(array, tensor)


def test_autocast_leaves_the_gates_and_the_state_alone(device):
    given = arguments(T=1, device=device, return_state=True)
    with torch.autocast(device.type, torch.bfloat16):
        results = pk.gated_delta_rule(**given)
    expected = pk.gated_delta_rule(**given | {name: given[name].bfloat16() for name in "qkv"})
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


def test_only_the_inputs_are_kept_for_the_backward_pass():
    given, kept = arguments(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()), lambda _: None):
        pk.gated_delta_rule(**given | {"v": given["v"].requires_grad_()})
    assert kept == [x.data_ptr() for x in given.values() if torch.is_tensor(x)]


@pytest.mark.parametrize("name", ["sm_90a", "sm_86", "sm_75", "gfx942", "gfx1100"])
def test_every_head_size_has_tiles_in_48_kib(name):
    gpu = Gpu(targets.find(name).restricted(shared_limit=49152))
    for dtype, D, B in itertools.product(FLOATS[1:], (128, 256), (1, 8)):
        sizes = [kernel.config.get("shared_bytes", 0) for kernel, _ in kernels_of(layer(B, 4096, True, dtype, D), gpu)]
        assert 0 < max(sizes) <= 49152


def test_few_sequences_are_solved_beforehand():
    def names(B):
        return [kernel.name for kernel, _ in kernels_of(layer(B, 4096), Gpu(targets.find("sm_90a")))]

    assert (names(1), names(8)) == (["delta_rule_solve", "delta_rule_forward"], ["delta_rule_forward"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lowering", "kernel", "dtype", "D"),
    [
        ("gfx1100", "auto", "forward", torch.bfloat16, 256),
        ("gfx1201", "auto", "backward", torch.float32, 128),
        ("gfx1100", "alias", "backward", torch.float16, 128),
        ("sm_90a", "alias", "forward", torch.bfloat16, 128),
    ],
)
def test_crowded_kernels_use_no_scratch(name, lowering, kernel, dtype, D):
    target = require_inspection(name).restricted(lowering)
    if (target.vendor, lowering) == ("amd", "alias"):
        require_rocwmma()
    example = Example(f"delta_rule_{kernel}", layer(8, 4096, kernel != "forward", dtype, D))
    assert inspection.inspect_kernel(example.kernel_for(target), target).problems == []


@pytest.mark.slow
def test_a_crowded_scan_is_right():
    """The suite's quick cases have heads too small for one."""
    ((scan, _),) = kernels_of(layer(8, 4096, D=128), Gpu(targets.find("gfx1100")))
    assert scan.config["is_crowded"]
    with pk.config(emulate="gfx1100"):
        cases.dense(Trial(torch.device("cpu"), seed=0), T=40, H=4, D=128, Dv=128, learns=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm_75", "gfx1100"])  # each takes plain arithmetic, in its own way
def test_an_fp32_state_that_never_decays_stays_accurate(name):
    (case,) = (case for case in cases.CASES if case.name == "identical_keys[beta=2,dtype=float32,D=128,Dv=128]")
    with pk.config(emulate=name):
        outcome = suite.run(case, "cpu")
    assert outcome.status == "passed", outcome.message
