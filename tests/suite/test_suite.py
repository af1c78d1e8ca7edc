"""The numerics suite, on every emulated target and on the GPU under each lowering."""

import pytest
from configs import EMULATED, FIRST_TARGETS, GPU_CONFIGS, slow_but_for

import portakern as pk
from portakern import suite

QUICK = [case for case in suite.CASES if case.scale == suite.Scale.QUICK]


def require_pass(outcome):
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.id)
@pytest.mark.parametrize("target", slow_but_for(FIRST_TARGETS, EMULATED))
def test_emulated(target, case):
    with pk.config(emulate=target):
        require_pass(suite.run(case, "cpu"))


@pytest.mark.parametrize("case", suite.CASES, ids=lambda case: f"{case.scale.name.lower()}-{case.id}")
@pytest.mark.parametrize("name", slow_but_for(["auto"], GPU_CONFIGS))
def test_hardware(gpu, name, case):
    with pk.config(**GPU_CONFIGS[name]):
        require_pass(suite.run(case, gpu))


def test_reports_can_tell_the_cases_apart():
    assert len({case.id for case in suite.CASES}) == len(suite.CASES)
