"""What `bench --save` and `matrix --save` tell of a machine, and what they keep to themselves."""

import json
import os
import platform
import sys

import pytest
import torch
from typer.testing import CliRunner

import portakern as pk
from portakern.runtime import sources
from portakern.tools import bench, provenance
from portakern.tools.bench import measure, saved
from portakern.tools.cli import app
from portakern.tools.matrix import plan, runner

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('File "/home/Ann Lee/work/train.py", line 3', 'File ".../train.py", line 3'),
        ("cannot use /home/Ann Lee: it is full", "cannot use ~: it is full"),
        ("-I/mnt/ann/rocm/include and /opt/rocm-6.3", "-I.../include and .../rocm-6.3"),
        (f"{sources.KERNELS}/pk/team.h:12:3: error", "<portakern>/kernels/pk/team.h:12:3: error"),
        (f"in {sys.prefix}/lib/torch/x.py", "in .../x.py"),
        *((text, text) for text in ("open /dev/kfd.", "softmax/rows: 3 TB/s, 1 / 2", "https://example.org/a/b")),
    ],
)
def test_paths_are_left_out(monkeypatch, text, kept):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    assert provenance.without_paths({"rows": [{"message": text, "n": 1}]}) == {"rows": [{"message": kept, "n": 1}]}


def raising(error):
    def set_up(device):
        raise error

    return measure.Row("broken", type(error).__name__, set_up)


def test_a_saved_bench_has_each_rows_kernels_and_errors(tmp_path):
    product = measure.Row("int8", "tiny", lambda device: bench.int8.matmul(device, 32, 32, 32))
    refused = raising(pk.CompileError(f"{os.path.expanduser('~')}/x/k.cpp:1: no"))
    saved.measure_into(tmp_path / "bench.json", [product, refused, product], CPU)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert (report["unfinished"], report["device"]["lowering"]) == (None, "plain")
    assert [(row["wrong"], row["kernels"]) for row in report["rows"]] == [
        *((None, [0]), ("CompileError: .../k.cpp:1: no", []), (None, [0]))
    ]
    (kernel,) = report["kernels"]
    assert kernel["name"] == "int8_matmul" and kernel["config"]["left_ring"].startswith("pk::Ring<pk::SharedTile<")


def test_a_saved_bench_names_the_row_that_ended_it(tmp_path):
    with pytest.raises(SystemExit):
        saved.measure_into(tmp_path / "bench.json", [raising(pk.DeviceError("first")), raising(SystemExit())], CPU)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert (report["unfinished"], len(report["rows"])) == ("broken: SystemExit", 1)


@pytest.mark.parametrize("others", [[], ["--tune"]])
def test_bench_checks_where_it_will_save_before_it_runs(tmp_path, others):
    path = tmp_path / "bench.json" if others else tmp_path
    assert CliRunner().invoke(app, ["bench", "--save", str(path), *others]).exit_code == 2


def test_a_matrix_run_does_not_name_its_machine(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "anns-laptop")
    run = runner.run(plan.Plan([], [], False, {"hip": "/srv/ann/rocm/libhiprtc.so does not work"}))
    assert "ann" not in json.dumps([run["machine"], run["missing"]])
    assert "libhiprtc.so" in run["missing"]["hip"]


def test_on_a_gpu_bench_saves_resources(gpu, tmp_path):
    row = measure.Row("attention", "small", lambda device: bench.attention.backward(device, 1, 2, 1, 256, 128, True))
    saved.measure_into(tmp_path / "bench.json", [row], gpu)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["device"]["driver"] and report["rows"][0]["microseconds"]
    kernel = next(kernel for kernel in report["kernels"] if kernel["name"] == "attention_backward")
    assert kernel["registers"] > 0 and kernel["occupancy"]["blocks"] >= 1
