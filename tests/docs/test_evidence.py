"""ci/evidence.sh's order of work, with a stand-in for Python that notes what it is asked."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "ci" / "evidence.sh"
PYTHON = """#!/bin/sh
case "$*" in
  *get_device_name*) echo "$GPU"; exit;;
  *FAMILIES*) echo softmax int8; exit;;
  *--save*) for last; do :; done; : > "$last";;
esac
echo "$*"
case "$*" in *"$FAILS"*) exit 1;; esac
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(gpu="H100", fails="nothing"):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPU": gpu, "FAILS": fails}
        done = subprocess.run([SCRIPT, tmp_path / "my reports"], env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines(), done.stderr

    return run


@pytest.mark.parametrize(
    ("fails", "report"), [("bench --op softmax --save", "bench-softmax.json"), ("first_calls.py", "first_calls.md")]
)
def test_a_step_that_fails_keeps_the_manual_as_it_is_and_alone_is_run_again(run, tmp_path, fails, report):
    def made():
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "my reports").iterdir()}

    status, asked, said = run(fails=fails)
    assert (status, said.split()[-1]) == (1, report)
    assert not any("--page" in line or "figures.py" in line for line in asked)
    before = made()
    status, asked, _ = run()
    assert status == 0
    assert {name for name, _ in made().items() - before.items()} == {report}
    assert "bench-softmax.json" in asked[-1]


def test_nothing_is_timed_after_a_failed_matrix(run):
    status, asked, _ = run(fails="portakern matrix")
    assert (status, len(asked)) == (1, 1)


def test_a_run_goes_on_only_on_the_same_gpu(run):
    run(fails="bench")
    assert run(gpu="H200")[:2] == (2, [])
