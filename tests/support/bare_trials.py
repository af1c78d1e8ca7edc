"""A pytest plugin for runs under a sanitizer, which is then the judge.

Guards would hide a stray read from it, and the reference twins would take most of its time. So trials have neither.
"""

import torch
from torch.utils._pytree import tree_leaves

from portakern.suite.case import _POISON, Trial


def own_allocation(trial, shape, *, dtype, device=None):
    tensor = torch.empty(shape, dtype=dtype, device=device or trial.device)
    tensor.view(-1).view(torch.uint8).fill_(_POISON)
    return tensor


def forward(trial, op, *args, factor=None, **options):
    torch.manual_seed(0)  # some cases expect the same dropout twice
    return op(*args, **options)


def backward(trial, op, *args, wrt=(), factor=None, **options):
    upstream = [trial.upstream(result) for result in tree_leaves(op(*args, **options))]
    return trial.gradients(op, wrt, args, options, upstream)


def pytest_configure():
    Trial.empty, Trial.compare, Trial.compare_gradients = own_allocation, forward, backward
