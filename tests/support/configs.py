"""The emulated targets, and the settings of a GPU, that the numerics are checked under."""

import pytest

FIRST_TARGETS = ("sm_90a", "gfx942")  # one of each vendor's
EMULATED = [
    "host",
    "sm_75",
    "sm_80",
    "sm_90a",
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1030",
    "gfx1100",
    "gfx1201",
    "alias32",
    "alias64",
]
GPU_CONFIGS = {
    "auto": {},
    "mma": {"lowering": "mma"},
    "mma_tma": {"lowering": "mma_tma"},
    "alias": {"lowering": "alias"},
    "no_async": {"async_copy": False},
    "amd_schedule": {"async_copy": False, "shared_limit": 65536},
}


def slow_but_for(quick, names):
    """Parameters of a test that takes long for each."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
