"""Launches a tiny kernel for each capability that the probe reports, and says what really worked."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from portakern.ops.int8 import int8_matmul
from portakern.runtime import settings, sources
from portakern.runtime.errors import ToolchainError
from portakern.runtime.kernel import Kernel
from portakern.suite import header
from portakern.tools import capabilities
from portakern.tools.capabilities import Capabilities


@dataclass(frozen=True)
class Check:
    capability: str
    status: Literal["passed", "failed", "skipped", "unsupported"]
    ran_on: Literal["device", "emulated"]
    message: str = ""


def verify(device: Capabilities) -> list[Check]:
    """A target that is only described is emulated on the host."""
    if device.device is None:
        where, scope = torch.device("cpu"), settings.config(emulate=device.arch)
    else:
        where, scope = capabilities.running_on(device.device)
    emulated = device.device in (None, "cpu") and device.arch != "host"
    few, all_words = 4 * device.wave_size, device.shared_limit // 16 * 4
    round_trip = functools.partial(_round_trip, where, device.wave_size)
    checks: dict[str, Callable[[], bool]] = {
        f"waves of {device.wave_size}": functools.partial(round_trip, few, copies=False),
        f"{device.shared_limit} bytes of shared memory": functools.partial(round_trip, all_words, copies=False),
        "memcpy_async": functools.partial(round_trip, few, copies=True),
        **{f"{_name(dtype)} fragments": functools.partial(_fragments, where, dtype) for dtype in header.FRAGMENT_TYPES},
        f"tiles ({device.lowering} products, {device.copy} copies)": functools.partial(_tiles, where),
    }
    with scope:
        return [_run(name, check, "emulated" if emulated else "device") for name, check in checks.items()]


def _run(name: str, check: Callable[[], bool], ran_on: Literal["device", "emulated"]) -> Check:
    try:
        return Check(name, "passed", ran_on) if check() else Check(name, "failed", ran_on, "The result is wrong.")
    except ToolchainError as error:
        return Check(name, "skipped", ran_on, str(error))
    except NotImplementedError as error:
        return Check(name, "unsupported", ran_on, str(error))
    except RuntimeError as error:  # ours, or a fault on the GPU that comes out of torch's next wait
        return Check(name, "failed", ran_on, str(error))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _round_trip(where: torch.device, wave_size: int, words: int, copies: bool) -> bool:
    values = torch.arange(1, 4 * wave_size + 1, dtype=torch.int32, device=where)
    backwards, total = torch.zeros_like(values), values.new_zeros(1)
    Kernel(sources.self_test_source("probe"), "probe", {"WORDS": words, "COPIES": copies})(
        values, backwards, total, grid=1
    )
    return torch.equal(backwards, values.flip(0)) and total.item() == values.sum().item()


def _fragments(where: torch.device, dtype: torch.dtype) -> bool:
    generator, total = torch.Generator().manual_seed(0), torch.int32 if dtype == torch.int8 else torch.float32
    a, b, c = (torch.randint(-9, 10, (16, cols), generator=generator, device="cpu") for cols in (64, 64, 16))
    results = [c.to(where, total), torch.zeros_like(c).to(where, total)]
    header.fragment_matmul(dtype)(a.to(where, dtype), b.to(where, dtype), *results, grid=1)
    return all(header.error_share(result.cpu(), a, b, c) <= 1 for result in results)


def _tiles(where: torch.device) -> bool:
    a, b = torch.randint(-128, 128, (2, 64, 256), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.equal(int8_matmul(a.to(where, torch.int8), b.to(where, torch.int8)).cpu(), (a @ b.T).int())
