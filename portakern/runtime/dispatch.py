"""From a tensor's device and the settings in force to the driver and the lowering that serve it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from portakern.runtime import first_contact, settings, targets
from portakern.runtime.drivers import cuda, hip, host, opencl
from portakern.runtime.drivers.base import Device
from portakern.runtime.drivers.gpu import Gpu


@dataclass(frozen=True, eq=False)
class Site:
    """A device, and the lowering that kernels get on it."""

    device: Device
    target: targets.Target
    allocator: Callable[[tuple[int, ...], torch.dtype], Callable[[], torch.Tensor]]  # torch.empty there, prepared
    shares_scratch: bool = False  # whether small tensors may lie in one allocation; not where each gets guards
    contact: first_contact.Outcome | None = None  # on a GPU


def site_of(where: torch.device) -> Site:
    """On a GPU, this runs the self-test if the lowering still needs it."""
    return _site(where, settings.current())


def expected_site(where: torch.device) -> Site:
    """The same, unless a self-test that has not run yet should fail. It launches nothing."""
    return _new_site(where, settings.current().settings, first_contact.recall)


@functools.cache
def gpu(index: int) -> Gpu:
    return hip.HipDevice(index) if torch.version.hip else cuda.CudaDevice(index)


_host = functools.cache(host.HostDevice)
opencl_device = functools.cache(opencl.OpenclDevice)


@functools.cache
def _simulated(target: targets.Target, checkout: Path) -> Device:
    from portakern.runtime.drivers import simulator  # only the matrix asks for it

    return simulator.SimulatedDevice(target, checkout)


@functools.cache
def _site(where: torch.device, scope: settings.Scope) -> Site:
    return _new_site(where, scope.settings, first_contact.settle)


def _new_site(
    where: torch.device, chosen: settings.Settings, meet: Callable[[Gpu, targets.Target, bool], first_contact.Outcome]
) -> Site:
    device: Device
    if where.type == "cuda":
        device = gpu(where.index)
    elif where.type == "cpu" and chosen.device is not None:
        device = chosen.device
    elif where.type == "cpu" and chosen.opencl is not None:
        device = opencl_device(chosen.opencl)
    elif where.type == "cpu" and chosen.simulator is not None:
        device = _simulated(targets.find(chosen.emulate), chosen.simulator)
    elif where.type == "cpu":
        device = _host(targets.find(chosen.emulate), chosen.shuffle_lanes)
    else:
        raise ValueError(f"tensors must be on an NVIDIA GPU, an AMD GPU or the CPU, got {where}")
    target, contact = device.target.restricted(chosen.lowering, chosen.async_copy), None
    if isinstance(device, Gpu):
        contact = meet(device, target, chosen.lowering == "alias")
        target = contact.target
    target = target.restricted(shared_limit=chosen.shared_limit)

    def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return functools.partial(chosen.allocate, shape, dtype=dtype, device=where)

    is_usual = chosen.allocate is torch.empty
    return Site(device, target, device.allocator if is_usual else allocator, is_usual, contact)
