"""The numerics suite, on every emulated target and on the GPU under each lowering."""

import pytest

import portakern as pk
from portakern import suite

EMULATED = [
    "host",
    "sm_75",
    "sm_80",
    "sm_90a",
    "gfx90a",
    "gfx942",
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
QUICK = [case for case in suite.CASES if case.scale == suite.Scale.QUICK]


def require_pass(outcome):
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.id)
@pytest.mark.parametrize("target", EMULATED)
def test_emulated(target, case):
    with pk.config(emulate=target):
        require_pass(suite.run(case, "cpu"))


@pytest.mark.parametrize("case", suite.CASES, ids=lambda case: f"{case.scale.name.lower()}-{case.id}")
@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_hardware(gpu, name, case):
    with pk.config(**GPU_CONFIGS[name]):
        require_pass(suite.run(case, gpu))


def test_reports_can_tell_the_cases_apart():
    assert len({case.id for case in suite.CASES}) == len(suite.CASES)
