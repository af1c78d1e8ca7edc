"""Fills the cache by making calls on a device that builds their kernels and launches nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from portakern import compilers, dispatch, self_test, settings, targets
from portakern.drivers import host
from portakern.drivers.base import Device
from portakern.drivers.dry import DryDevice
from portakern.drivers.gpu import Gpu
from portakern.ops.attention import attention
from portakern.ops.int8 import int8_linear, int8_matmul, quantize
from portakern.ops.inverse import chunked_inverse
from portakern.ops.softmax import cross_entropy, softmax

_HALVES = (torch.bfloat16, torch.float16)
_LENGTHS = [2**n for n in range(13)]  # a length chooses its kernel by the range that it is in
_HEADS = ((32, 8, 128), (12, 12, 64))  # of queries, of keys, and their size: Llama 3's and GPT-2's
_VOCABULARIES = (128256, 50257)
_LAYERS = ((4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336))


def like_present(where: torch.device) -> DryDevice:
    site = dispatch.site_of(where)
    device = site.device
    if isinstance(device, Gpu):
        device.require_working(site.target)  # its self-test has kernels too
    if isinstance(device, host.HostDevice):
        host.runtime()
    return DryDevice(device.target, device.compiler(), device.multiprocessors, device.most_threads)


def like_absent(target: targets.Target, multiprocessors: int) -> DryDevice:
    """Only the compiler that a real one would use makes entries that it would find."""
    device = DryDevice(target, compilers.native(target), multiprocessors, Device.most_threads)
    if (lowered := target.restricted(settings.current().settings.lowering)).matrix == "alias":
        device.images.update(self_test.build(device, lowered, dtype) for dtype in self_test.ELEMENTS)
    return device


def rehearsing(device: DryDevice) -> AbstractContextManager[None]:
    """Inside it, ops on CPU tensors build the kernels that they would use on that device, and give zeros."""
    return settings.override(device=device, allocate=torch.zeros)


def make_usual_calls(op: str) -> None:
    with settings.override(allocate=torch.empty):  # memory that is never touched costs nothing
        _USUAL_CALLS[op]()


def _both_passes(op: Callable[..., torch.Tensor], *inputs: torch.Tensor, **options: Any) -> None:
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    result = op(*inputs, **options)
    torch.autograd.grad(result, leaves, torch.empty_like(result))


def _attention() -> None:
    for dtype, (heads, kv_heads, size), batch, length in itertools.product(_HALVES, _HEADS, (1, 8), _LENGTHS):
        q, k = (torch.empty(batch, length, count, size, dtype=dtype) for count in (heads, kv_heads))
        attention(q[:, :1], k, k, causal=True)
        _both_passes(attention, q, k, k, causal=True)


def _softmax() -> None:
    for dtype, rows in itertools.product((*_HALVES, torch.float32), _LENGTHS[:11]):
        for width in _LENGTHS[5:]:
            _both_passes(softmax, torch.empty(rows, width, dtype=dtype))
        for width in _VOCABULARIES:
            logits = torch.empty(rows, width, dtype=dtype)
            softmax(logits)
            _both_passes(cross_entropy, logits, torch.zeros(rows, dtype=torch.int64))


def _int8() -> None:
    for dtype, (outputs, depth) in itertools.product(_HALVES, _LAYERS):
        weight = quantize(torch.empty(outputs, depth, dtype=dtype), rotate=True)
        for rows in (*_LENGTHS[:6], *range(64, 4097, 64)):  # these tiles are chosen to fill the device
            int8_linear(torch.empty(rows, depth, dtype=dtype), weight)
            int8_matmul(torch.empty(rows, depth, dtype=torch.int8), weight.values)


def _inverse() -> None:
    for dtype, chunk in itertools.product((torch.bfloat16, torch.float32), (16, 32, 64, 128)):
        _both_passes(chunked_inverse, torch.empty(1, chunk, chunk, dtype=dtype))


_USUAL_CALLS = {"attention": _attention, "softmax": _softmax, "int8": _int8, "inverse": _inverse}
