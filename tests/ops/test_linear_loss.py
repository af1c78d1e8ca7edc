"""What linear cross-entropy spares: memory, products and ignored rows. The suite has its numerics."""

import numpy
import pytest
import torch
from op_calls import assert_same, normal
from torch.profiler import ProfilerActivity, profile

import portakern as pk
from portakern.ops.plan import Plan
from portakern.ops.softmax.linear import api, products, steps
from portakern.runtime import dispatch
from portakern.suite.case import Trial
from portakern.suite.linear_loss import frequent_classes
from portakern.tools.bench.timing import microseconds


def inputs(N, K, V, device="cpu", learns=(True, True)):
    torch.manual_seed(0)
    x, weight = (
        x.to(device).requires_grad_(wants) for x, wants in zip((normal(N, K), normal(V, K) / 4), learns, strict=True)
    )
    return x, weight, torch.randint(V, (N,), device=device)


def peak_bytes(call, device):
    call()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        call()
    changes = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    return numpy.cumsum([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).max()


def test_the_peak_is_a_share_of_the_logits_and_one_gradient_of_the_weight(device):
    N, V = (8192, 32000) if device.type == "cuda" else (512, 1024)
    x, weight, target = inputs(N, 8, V, device)
    peak = peak_bytes(lambda: torch.autograd.grad(pk.linear_cross_entropy(x, weight, target), (x, weight)), device)
    assert peak < 0.35 * N * V * 2
    x, weight, target = inputs(2, 256, V, device)
    peak = peak_bytes(lambda: torch.autograd.grad(pk.linear_cross_entropy(x, weight, target) / 3, weight), device)
    assert weight.nbytes <= peak < 1.2 * weight.nbytes


@pytest.mark.parametrize(
    ("reduction", "learns", "products"),
    [("mean", (True, True), 3), ("sum", (True, False), 2), ("mean", (False, True), 2), ("mean", (False, False), 1),
     ("none", (True, True), 4), ("none", (True, False), 2)],
)  # fmt: skip
def test_no_product_is_made_that_is_not_needed(reduction, learns, products, monkeypatch):
    launched, launch = [], Plan.launch
    monkeypatch.setattr(
        Plan, "launch", lambda plan, kernel, **given: (launched.append(kernel.name), launch(plan, kernel, **given))
    )
    api._op.plans.clear(), api._backward_op.plans.clear()
    loss = pk.linear_cross_entropy(*inputs(9, 16, 40, learns=learns), reduction=reduction).sum()
    if any(learns):
        loss.backward()
    assert sum(name in ("linear_loss_logits", "linear_loss_gradient") for name in launched) == products


@pytest.mark.parametrize("chunks", [8, 40])
def test_the_weights_gradient_keeps_to_the_rule_over_many_chunks(chunks, device, monkeypatch):
    """Chunks are made as small as they can be. Forty roundings to bfloat16 can break the rule."""
    rows = products.choose("logits", torch.bfloat16, dispatch.site_of(device).target).rows
    monkeypatch.setattr(steps, "_CHUNK_BYTES", 1)
    frequent_classes(Trial(device, 0), N=chunks * rows, K=16, V=20)


def test_a_retained_graph_gives_the_same_bits_again_and_leaves_the_first_alone(device):
    x, weight, target = inputs(9, 16, 40, device)
    loss = pk.linear_cross_entropy(x, weight, target) / 3
    first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
    expected = [gradient.clone() for gradient in first]
    assert_same([*torch.autograd.grad(loss, (x, weight)), *first], expected * 2)


def test_a_second_derivative_is_refused_and_not_dropped(device):
    x, weight, target = inputs(9, 16, 40, device)
    (gradient,) = torch.autograd.grad(pk.linear_cross_entropy(x, weight, target), x, create_graph=True)
    torch.testing.assert_close(
        gradient, *torch.autograd.grad(pk.linear_cross_entropy(x, weight, target), x), atol=1e-3, rtol=2e-2
    )
    with pytest.raises(NotImplementedError, match="gradient of linear_cross_entropy_backward"):
        gradient.square().sum().backward()


def test_a_tied_weight_gets_both_gradients(device):
    _, weight, target = inputs(9, 16, 40, device)
    ours, truth = (
        torch.autograd.grad(op(tied[target.flip(0)], tied, target), weight)
        for op, tied in ((pk.linear_cross_entropy, weight), (pk.reference.linear_cross_entropy, weight.float()))
    )
    torch.testing.assert_close(ours, truth, atol=2e-3, rtol=2e-2)


def test_ignored_rows_take_no_time(gpu):
    x, weight, target = inputs(8192, 1024, 32000, gpu)
    times = [
        microseconds(lambda t=t: torch.autograd.grad(pk.linear_cross_entropy(x, weight, t), (x, weight)), gpu)
        for t in (target, target.masked_fill(torch.arange(8192, device=gpu) % 4 > 0, -100))
    ]
    assert times[1] < 0.6 * times[0]


def test_arrays():
    x, weight, target = (x.detach().float().numpy() for x in inputs(9, 16, 40))
    given = (x, weight, target.astype(numpy.int64))
    ours, theirs = (
        op(*given, bias=weight[:, 0]) for op in (pk.linear_cross_entropy, pk.reference.linear_cross_entropy)
    )
    assert isinstance(ours, numpy.ndarray)
    numpy.testing.assert_allclose(ours, theirs, rtol=1e-6)


X, WEIGHT, TARGET = torch.zeros(4, 8), torch.zeros(5, 8), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[None]}, ValueError, r"x must have shape \[N, K\]"),
        ({"x": X.double()}, TypeError, r"cast it with x.float\(\)"),
        ({"weight": WEIGHT.half()}, TypeError, "weight must have x's dtype torch.float32, got torch.float16"),
        ({"weight": WEIGHT.T}, ValueError, r"weight must have shape \[V, K\] with x's K=8, got \[8, 5\]"),
        ({"weight": WEIGHT[:0]}, ValueError, "weight must have at least one class"),
        ({"weight": WEIGHT[:1].expand(2**30 + 1, 8)}, ValueError, r"weight's V must be at most 2\*\*30"),
        ({"weight": [0.0]}, TypeError, "weight must be a torch tensor"),
        ({"target": TARGET[:3]}, ValueError, r"target must have shape \[N\]=\[4\]"),
        ({"target": TARGET.float()}, TypeError, "target must have dtype torch.int32 or torch.int64"),
        ({"bias": X[0]}, ValueError, r"bias must have shape \[V\]=\[5\]"),
        ({"softcap": -1}, ValueError, "softcap must be a finite number from 0"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        pk.linear_cross_entropy(**{"x": X, "weight": WEIGHT, "target": TARGET, **changes})
