"""Fills the cache by making calls on a device that builds their kernels and launches nothing."""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from portakern.ops import FAMILIES, family
from portakern.runtime import compilers, dispatch, records, self_test, settings, targets, torch_internals
from portakern.runtime.drivers import host
from portakern.runtime.drivers.base import Device
from portakern.runtime.drivers.dry import DryDevice
from portakern.runtime.kernel import Kernel

_MAP_NORESERVE = 0x4000  # Linux's; Python names it from 3.13 on


def like_present(where: torch.device) -> DryDevice:
    """A GPU has its first contact now, so that the kernels are those of the lowering that it will use."""
    site = dispatch.site_of(where)
    device, target = site.device, site.target if site.contact and site.contact.failures else site.device.target
    if isinstance(device, host.HostDevice):
        host.runtime()
    return DryDevice(target, device.compiler(), device.multiprocessors, device.most_threads)


def like_absent(target: targets.Target, multiprocessors: int) -> DryDevice:
    """Only the compiler that a real one would use makes entries that it would find."""
    return DryDevice(target, compilers.native(target), multiprocessors, Device.most_threads)


def replay(device: DryDevice, call: records.Call) -> None:
    """Builds the kernels that the call would use on that device."""
    with settings.config(**call.config), _torch_switches(call.tf32, call.deterministic), _building_for(device) as site:
        if call.source is None:
            _replay_op(call.name, call.arguments)
        else:
            kernel = Kernel(call.source, call.name, call.arguments)
            device.images.add(kernel.build(site.target, device.compiler()).image)


def make_usual_calls(device: DryDevice, op: str) -> None:
    with _building_for(device) as site:
        gpu = family.Gpu(site.target, device.multiprocessors, device.most_threads)
        for kernel, lowering in family.kernels_of(FAMILIES[op].usual_calls, gpu):
            device.images.add(kernel.build(lowering, device.compiler()).image)


@contextmanager
def _building_for(device: DryDevice) -> Iterator[dispatch.Site]:
    """Ops on CPU tensors then build their kernels and write no results, so no user's code may run inside it."""
    with settings.override(device=device, allocate=_untouched):
        site = dispatch.site_of(device.torch_device)
        chosen = settings.current().settings
        _build_self_test(device, device.target.restricted(chosen.lowering, chosen.async_copy))
        yield site


@functools.cache
def _build_self_test(device: DryDevice, target: targets.Target) -> None:
    """A GPU runs it before it trusts that lowering."""
    if target.vendor in ("nvidia", "amd") and not target.has_met_hardware:
        device.images.update(self_test.build(device, target).values())


@contextmanager
def _torch_switches(tf32: bool, deterministic: bool) -> Iterator[None]:
    def switch(tf32: bool, deterministic: bool) -> None:
        if tf32 != settings.allows_tf32():
            torch.backends.cuda.matmul.allow_tf32 = tf32
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)

    before = settings.allows_tf32(), torch.are_deterministic_algorithms_enabled()
    try:
        switch(tf32, deterministic)
        yield
    finally:
        switch(*before)


def _replay_op(name: str, given: dict[str, Any]) -> None:
    op = getattr(getattr(torch.ops.portakern, name, None), "default", None)
    parameters = {} if op is None else torch_internals.argument_types(op)
    if op is None or given.keys() - parameters.keys():
        raise ValueError(f"this release has no op {name} that takes {', '.join(given)}: record the calls again")
    op(**{key: _stand_in(given.get(key)) for key in parameters})


def _stand_in(value: Any) -> Any:
    if isinstance(value, list):
        return [_stand_in(part) for part in value]
    if not isinstance(value, records.Layout):
        return value
    last = sum(max(size - 1, 0) * stride for size, stride in zip(value.shape, value.strides, strict=True))
    return _memory(last + 1, value.dtype, value.misalignment).as_strided(value.shape, value.strides)


def _untouched(shape: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _memory(math.prod(shape), dtype).view(shape)


def _memory(elements: int, dtype: torch.dtype, misalignment: int = 0) -> torch.Tensor:
    """Addresses alone. torch.empty would be refused more than this machine's memory, which a GPU's may exceed."""
    count = max(elements, 1)
    pages = mmap.mmap(-1, misalignment + count * dtype.itemsize, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=misalignment)[:elements]
