"""The host back end under AddressSanitizer, which has to be in a process from its start."""

import os
import subprocess
import sys

import pytest
from paths import SUPPORT
from toolchains import require

import portakern as pk
from portakern import suite
from portakern.runtime.compilers import cxx

PRELUDE = f"import sys, torch, portakern as pk; sys.path.append({str(SUPPORT)!r})"

SUITE = """
from bare_trials import own_allocation
from portakern import suite

suite.case.Trial.empty = own_allocation
cases = {case.id: case for case in suite.CASES}
with pk.config(emulate=sys.argv[1], shuffle_lanes=7):
    for name in sys.argv[2:]:
        outcome = suite.run(cases[name], "cpu")
        print(outcome.status, name, outcome.message, flush=True)
"""

OVERRUN = """
source = '''
struct Args { float* data; int at; };
struct Shared { float values[32]; };
PK_KERNEL(planted, Args, Shared, 32, 1) {
  float own[32] = {};
  pk::sync_block();
  volatile float* memory = MEMORY;
  args.data[0] = memory[args.at];
}'''
kernel = pk.Kernel(source, "planted", {"MEMORY": sys.argv[1]})
for at in (31, 32):
    kernel(torch.zeros(32), at, grid=1)
    print("survived", at, flush=True)
"""

QUICK = [case for case in suite.CASES if case.scale == suite.Scale.QUICK]


def python(code, *args, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [sys.executable, "-c", f"{PRELUDE}\n{code}", *args]
    environment = {**inherited, "PORTAKERN_SANITIZE": "1", **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture
def preloaded():
    return require(cxx.find().sanitizer_variables)


def first_of_each_op(cases):
    return list({case.op: case for case in reversed(cases)}.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "cases"), [("gfx942", QUICK), ("sm_90a", first_of_each_op(QUICK))], ids=["gfx942", "sm_90a"]
)
def test_suite_with_shuffled_lanes(preloaded, target, cases):
    done = python(SUITE, target, *(case.id for case in cases), **preloaded)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    assert [line.strip() for line in done.stdout.splitlines()] == [f"passed {case.id}" for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "kind"), [("args.data", "heap"), ("shared.values", "heap"), ("own", "stack")])
def test_a_read_one_past_the_end_is_caught(preloaded, tmp_path, memory, kind):
    done = python(OVERRUN, memory, **preloaded, TMPDIR=str(tmp_path))  # it leaves its libraries behind
    assert done.returncode != 0
    assert done.stdout == "survived 31\n"
    assert f"AddressSanitizer: {kind}-buffer-overflow" in done.stderr
    assert "planted.cpp:8" in done.stderr


def test_a_missing_preload_is_an_error_that_gives_the_variables(preloaded):
    done = python("pk.softmax(torch.ones(3))")
    assert "ToolchainError: PORTAKERN_SANITIZE needs AddressSanitizer preloaded" in done.stderr
    assert preloaded["LD_PRELOAD"] in done.stderr


def test_the_variable_is_0_or_1(monkeypatch):
    monkeypatch.setenv("PORTAKERN_SANITIZE", "thread")
    with pytest.raises(pk.ToolchainError, match="PORTAKERN_SANITIZE must be 0 or 1, got 'thread'"):
        cxx.find.__wrapped__()
