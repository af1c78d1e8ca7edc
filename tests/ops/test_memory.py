"""Softmax, cross-entropy and the inverse allocate their results, and at most a few values for each row."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import portakern as pk

SMALL_BYTES = 8192  # a few values for each row


def allocated(call, device):
    """All the bytes that the call asks for, once its kernels are built."""
    call()
    if device.type == "cuda":
        before = torch.cuda.memory_stats(device)["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats(device)["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        call()
    return sum(
        max(event.nbytes(), 0) for event in record.profiler.kineto_results.events() if event.name() == "[memory]"
    )


CALLS = {
    "softmax": (lambda x: pk.softmax(x), 2),
    "log_softmax along the first": (lambda x: pk.log_softmax(x, 0), 2),
    "causal softmax of a view": (lambda x: pk.softmax(x.T, causal=True, scale=0.5), 2),
    "cross-entropy": (lambda x: pk.cross_entropy(x, torch.zeros(len(x), dtype=torch.int64, device=x.device)), 1),
    "inverse": (lambda x: pk.chunked_inverse(x.view(1, -1, 4, 16), layout="bsnd"), 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_both_passes_allocate_only_their_results(name, device):
    op, results = CALLS[name]
    x = torch.zeros(64, 1001, dtype=torch.bfloat16, device=device, requires_grad=True)
    upstream = torch.ones_like(op(x))
    used = allocated(lambda: torch.autograd.grad(op(x), x, upstream), device)
    assert results * x.nbytes <= used <= results * x.nbytes + SMALL_BYTES


def test_a_broadcast_masks_gradient_needs_no_tensor_of_the_scores_size(device):
    x = torch.zeros(64, 128, 1001, dtype=torch.bfloat16, device=device)
    mask = torch.zeros_like(x[0], requires_grad=True)
    y = pk.softmax(x, mask=mask)
    assert allocated(lambda: torch.autograd.grad(y, mask, x, retain_graph=True), device) <= x.nbytes / 4
