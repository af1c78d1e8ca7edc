"""ci/evidence.sh's order of work, with a stand-in for Python that notes what it is asked."""

import os
import subprocess
from pathlib import Path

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


def test_a_run_stops_at_a_failure_and_goes_on_from_there_only_on_the_same_gpu(tmp_path):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(gpu="H100", fails="nothing"):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPU": gpu, "FAILS": fails}
        done = subprocess.run([SCRIPT, tmp_path / "my reports"], env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    status, first = run(fails="bench --op int8")
    assert status == 1
    assert "bench --op int8" in first[-1]
    assert run(gpu="H200") == (2, [])
    status, second = run()
    assert status == 0
    assert set(first) & set(second) == {first[-1]}
    assert "bench-softmax.json" in second[-1]
