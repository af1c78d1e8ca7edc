"""The numerics suite, on every emulated target and on the GPU under each lowering."""

import itertools

import pytest
from configs import EMULATED, FIRST_TARGETS, GPU_CONFIGS, slow_but_for

import portakern as pk
from portakern import suite
from portakern.runtime import targets
from portakern.suite import linear_loss

QUICK = [case for case in suite.CASES if case.scale == suite.Scale.QUICK]


def require_pass(outcome):
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


def emulations():
    """Without the slow tests, the cases take the vendors in turn."""
    shapes = {}
    for name in (*FIRST_TARGETS, *(name for name in EMULATED if name not in FIRST_TARGETS)):
        target = targets.find(name)
        # Softmax itself has no products and no copies, so it is the same code wherever these are the same.
        is_new = shapes.setdefault((target.wave_size, target.cluster_limit, target.shared_limit), name) == name
        for case, first in zip(QUICK, itertools.cycle(FIRST_TARGETS)):
            if name == "gfx942" and name != first:  # test_sanitizer.py runs every case on it
                continue
            if is_new or case.op != "softmax" or case in linear_loss.CASES:
                yield pytest.param(name, case, id=f"{name}-{case.id}", marks=() if name == first else pytest.mark.slow)


@pytest.mark.parametrize(("target", "case"), list(emulations()))
def test_emulated(target, case):
    # The alias goes through shared memory all the time, so a race between waves shows there.
    with pk.config(emulate=target, shuffle_lanes=int(target == "alias32")):
        require_pass(suite.run(case, "cpu"))


@pytest.mark.parametrize("case", suite.CASES, ids=lambda case: f"{case.scale.name.lower()}-{case.id}")
@pytest.mark.parametrize("name", slow_but_for(["auto"], GPU_CONFIGS))
def test_hardware(gpu, name, case):
    with pk.config(**GPU_CONFIGS[name]):
        require_pass(suite.run(case, gpu))


def test_reports_can_tell_the_cases_apart():
    assert len({case.id for case in suite.CASES}) == len(suite.CASES)
