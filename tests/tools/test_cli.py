"""`demo` and `bench`, and what happens on a machine that lacks something."""

import json
import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from portakern.tools.cli import app


def python(*args, **environment):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


def test_demo():
    result = CliRunner().invoke(app, ["demo", "--json"])
    assert result.exit_code == 0
    ops = json.loads(result.stdout)["ops"]
    assert [op["op"] for op in ops] == ["attention", "softmax", "int8_matmul", "chunked_inverse", "gated_delta_rule"]
    assert all(op["relative_error"] < 0.01 for op in ops)
    assert all(0 < op["error_share"] <= 1 and op["microseconds"] > 0 for op in ops)


def test_import_needs_no_compiler_and_loads_no_optional_back_end(tmp_path):
    program = "import sys, torch; before = set(sys.modules); import portakern; print(*set(sys.modules) - before)"
    done = python("-c", program, PATH="", CXX="", PORTAKERN_CACHE=str(tmp_path))
    assert done.returncode == 0
    unwanted = {"hip", "pyopencl", "typer", *(() if torch.version.cuda else ("cuda",))}
    assert not {name.partition(".")[0] for name in done.stdout.split()} & unwanted
    assert list(tmp_path.iterdir()) == []


def test_a_missing_compiler_is_one_sentence():
    done = python("-m", "portakern", "demo", PATH="", CXX="")
    assert done.returncode == 1
    assert done.stderr.startswith("portakern: CPU tensors need a C++17 compiler: install g++")
    assert done.stderr.count("\n") == 1


def test_a_bad_environment_variable_is_wrong_usage():
    done = python("-m", "portakern", "demo", PORTAKERN_LOWERING="fastest")
    assert done.returncode == 2
    assert "PORTAKERN_LOWERING must be one of" in done.stderr


@pytest.mark.parametrize("arguments", [["bench", "--op", "conv"], ["bench", "--plot", "speed.xyz"], ["nonsense"]])
def test_wrong_usage(arguments):
    assert CliRunner().invoke(app, arguments).exit_code == 2


def test_bench_without_a_gpu():
    done = python("-m", "portakern", "bench", "--json")
    assert done.returncode == 1
    assert "needs a GPU" in json.loads(done.stdout)["error"]
