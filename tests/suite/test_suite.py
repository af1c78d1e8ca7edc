"""The numerics suite, on every emulated target and on the GPU under each lowering."""

import itertools
import operator

import pytest
from configs import EMULATED, FIRST_TARGETS, GPU_CONFIGS, PAIRS, slow_but_for

import portakern as pk
from portakern import suite
from portakern.runtime import targets
from portakern.suite import linear_loss

QUICK = [case for case in suite.CASES if case.scale == suite.Scale.QUICK]


def require_pass(outcome):
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


def targets_of(case, turn):
    """The two first targets, and as many others as CI has the time to compile for. `portakern matrix` runs all."""
    first = (FIRST_TARGETS[turn], FIRST_TARGETS[1 - turn])
    if case.op == "delta_rule" or case in linear_loss.CASES:
        return first
    if case.op in ("attention", "int8"):
        return (*first, *(pair[turn] for pair in PAIRS))
    others = itertools.chain(*PAIRS)
    if case.op == "softmax":  # it has no products and no copies, so it is the same code wherever these are the same
        shape = operator.attrgetter("wave_size", "cluster_limit", "shared_limit")
        return tuple({shape(targets.find(name)): name for name in (*others, *first)}.values())
    return (*first, *others)


def emulations():
    """Without the slow tests, the cases take the vendors in turn."""
    found = [
        pytest.param(name, case, id=f"{name}-{case.id}", marks=() if name == FIRST_TARGETS[turn] else pytest.mark.slow)
        for case, turn in zip(QUICK, itertools.cycle((0, 1)))
        for name in targets_of(case, turn)
    ]
    return sorted(found, key=lambda param: EMULATED.index(param.values[0]))  # a worker then builds a kernel once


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
