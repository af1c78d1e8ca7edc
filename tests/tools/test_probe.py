"""`pk.probe` and `portakern probe`."""

import json
import os
import subprocess
import sys

import pytest
from paths import ROOT
from typer.testing import CliRunner

import portakern as pk
from portakern.runtime import compilers, targets
from portakern.tools import verification
from portakern.tools.cli import app

SCRIPT = ROOT / "ci" / "toolchains.sh"


def cli(*args):
    return CliRunner().invoke(app, ["probe", *args])


def test_the_host_is_always_last():
    host = pk.probe()[-1]
    assert (host.device, host.vendor, host.arch, host.lowering, host.async_copy) == (
        "cpu",
        "host",
        "host",
        "plain",
        False,
    )
    assert host.compiler == compilers.native(targets.HOST).identity


def test_the_settings_in_force_show():
    with pk.config(emulate="sm_90a", lowering="mma", shared_limit=65536):
        for found in (pk.probe()[-1], pk.probe("SM90")[0]):
            assert (found.arch, found.lowering, found.copy, found.shared_limit) == ("sm_90a", "mma", "cp_async", 65536)
        assert pk.probe()[-1].vendor == "host"  # emulation is never passed off as a GPU


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_target_can_be_described(name):
    (described,) = json.loads(cli("--target", name.upper(), "--json").stdout)["devices"]
    assert (described["arch"], described["device"]) == (name, None)
    assert described["compiler"] or described["notes"]
    assert name in cli("--target", name).stdout


def test_what_targets_multiply():
    assert pk.probe("sm_75")[0].matrix_types == ("float16", "int8")
    assert pk.probe("gfx1030")[0].matrix_instructions == ()
    assert pk.probe("gfx1201")[0].matrix_instructions == ("WMMA",)


def test_an_unknown_target_is_wrong_usage():
    result = cli("--target", "[bold]gfx9", "--json")
    assert result.exit_code == 2 and "[bold]gfx9" in json.loads(result.stdout)["error"]


def test_a_bare_machine_is_told_what_to_install():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "CXX": "no-such-compiler"}
    script = "import sys; sys.modules['pyopencl'] = None; from portakern.tools.cli import main; main()"
    environment = {**os.environ, **hidden, "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}
    done = subprocess.run(
        [sys.executable, "-c", script, "probe", "--json"], env=environment, capture_output=True, check=True
    )
    report = json.loads(done.stdout)
    assert set(report["missing"]) == {"cuda", "hip", "opencl", "cpu"}
    assert all(": install" in why or ": check" in why for why in report["missing"].values())
    assert report["environment"]["HSA_OVERRIDE_GFX_VERSION"] == "10.3.0"


@pytest.mark.slow
def test_verify_every_device_here():
    """In a process of its own, because it loads every compiler and driver there is."""
    done = subprocess.run(
        [sys.executable, "-m", "portakern", "probe", "--verify", "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for device in json.loads(done.stdout)["devices"]:
        expected = "passed" if device["compiler"] else "skipped"
        assert [(check["status"], check["ran_on"]) for check in device["checks"]] == [(expected, "device")] * 7


def test_a_described_target_is_verified_by_emulation():
    checks = verification.verify(pk.probe("gfx942")[0])
    assert {(check.status, check.ran_on) for check in checks} == {("passed", "emulated")}


def test_verify_reports_kernels_that_do_nothing(monkeypatch):
    monkeypatch.setattr(pk.Kernel, "__call__", lambda *args, **options: None)
    result = cli("--target", "gfx942", "--verify")
    assert result.exit_code == 1
    assert "memcpy_async: FAILED, emulated" in result.stdout and "int8 fragments: FAILED" in result.stdout


def test_the_toolchain_script_needs_micromamba(tmp_path):
    done = subprocess.run(
        ["/bin/bash", SCRIPT, tmp_path / "new"], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "micromamba is not on PATH" in done.stderr
    assert not (tmp_path / "new").exists()
