"""`portakern matrix`: what it chooses to run, and what it makes of cases that go wrong."""

import json
import multiprocessing.process
import os
import signal
import time
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
import typer
from toolchains import require_inspection
from typer.testing import CliRunner

import portakern as pk
from portakern import suite
from portakern.inspection import amd
from portakern.ops import FAMILIES
from portakern.runtime import dispatch, settings, targets
from portakern.suite.case import Cases
from portakern.tools import capabilities
from portakern.tools.cli import common, matrix
from portakern.tools.matrix import checks, plan, report, runner, worker

app = typer.Typer()
app.command()(common.reporting_errors(matrix.command))


def invoke(*args):
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


def outcomes(series):
    return {result["case"]: result["status"] for result in series["results"]}


def fine(trial):
    trial.within(0.25)


def inexact(trial):
    trial.within(3.0)


def not_a_number(trial):
    trial.within(float("inf"))


def lacks_a_tool(trial):
    raise pk.ToolchainError("install it")


def not_lowered(trial):
    raise NotImplementedError("not here")


def too_large(trial):
    raise torch.OutOfMemoryError("out of memory")


def raises(trial):
    print("noise")
    raise KeyError("surprise")


def crashes(trial):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(trial):
    time.sleep(100)


@pytest.fixture
def use_cases(monkeypatch):
    def use(*functions):
        cases = Cases("softmax")
        for function in functions:
            cases.add(function)
        monkeypatch.setattr(suite, "CASES", tuple(cases))

    return use


@pytest.mark.slow
def test_a_real_run_with_every_report(tmp_path, monkeypatch):
    require_inspection("gfx1100")
    monkeypatch.setenv("ROCWMMA_INCLUDE", str(tmp_path))
    settings.current()  # this process reads the variable once, and must not keep the value below
    monkeypatch.setenv("PORTAKERN_LOWERING", "alias")  # which the matrix's worker must not heed
    saved, xml, page = (tmp_path / "new" / name for name in ("r.json", "r.xml", "r.md"))
    options = ["--save", saved, "--junit", xml, "--markdown", page, "--json"]
    done = invoke("--target", "GFX1100", "--target", " gfx1101", "--op", "Int8", *options)
    assert done.exit_code == 0, done.stderr
    assert "gfx1100 emulated int8" in done.stderr
    assert json.loads(done.stdout) == json.loads(saved.read_text())
    (run,) = report.load(saved)
    assert run["versions"]["torch"] == torch.__version__
    compiled, emulated, alias, _, twin = run["series"]
    assert compiled["by"].startswith("hipRTC")
    quick = [case.name for case in suite.CASES if case.op == "int8" and case.scale == suite.Scale.QUICK]
    assert outcomes(emulated) == dict.fromkeys(quick, "passed")
    assert set(outcomes(alias).values()) == {"skipped"}
    assert "rocWMMA's headers" in alias["results"][0]["message"]
    assert (twin["target"], twin["same_as"]) == ("gfx1101", "gfx1100")
    worst = max(result["worst"] for result in emulated["results"])
    assert f"| gfx1101 | compiled, emulated; {worst:.2f} |" in page.read_text()
    assert "emulated once, as gfx1100" in page.read_text()
    assert ElementTree.parse(xml).getroot().get("failures") == "0"


@pytest.mark.slow
def test_no_case_can_lose_the_report(use_cases):
    use_cases(inexact, not_a_number, lacks_a_tool, not_lowered, too_large, raises, crashes, fine)
    done = invoke("--target", "host", "--workers", 2, "--json")
    assert done.exit_code == 1
    (series,) = json.loads(done.stdout)["runs"][0]["series"]
    assert [(r["case"], r["status"], r["worst"], r["message"].partition("\n")[0]) for r in series["results"]] == [
        ("inexact", "failed", 3.0, "the error is 3 times what is allowed"),
        ("not_a_number", "failed", None, "the error is inf times what is allowed"),
        ("lacks_a_tool", "skipped", None, "install it"),
        ("not_lowered", "unsupported", None, "not here"),
        ("too_large", "skipped", None, "out of memory"),
        ("raises", "failed", None, "KeyError: 'surprise'"),
        ("crashes", "failed", None, "the process crashed: Killed"),
        ("fine", "passed", 0.25, ""),
    ]


def test_a_case_that_hangs_fails_and_an_interrupt_keeps_the_results(use_cases, monkeypatch):
    use_cases(fine, hangs, inexact)

    def listener(series, results, whole_op):
        monkeypatch.setattr(worker, "SECONDS_FOR_A_STEP", 0.5)
        if results[0]["case"] == "hangs":
            raise KeyboardInterrupt

    run = runner.run(plan.make(["host"]), listener, most_workers=1)
    assert outcomes(run["series"][0]) == {"fine": "passed", "hangs": "failed", "inexact": "skipped"}
    assert not run["complete"]


def test_an_interrupt_while_the_worker_exits_keeps_the_results(use_cases, monkeypatch):
    use_cases(fine)
    join = multiprocessing.process.BaseProcess.join

    def interrupted(process, timeout=None):
        if timeout:
            raise KeyboardInterrupt
        join(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "join", interrupted)
    assert outcomes(runner.run(plan.make(["host"]))["series"][0]) == {"fine": "passed"}


def test_with_no_compiler_nothing_passes(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = invoke("--target", "host", "--op", "int8")
    assert done.exit_code == 1
    assert "skipped (not emulated)" in done.stdout
    assert "no-such-compiler does not run" in done.stdout
    assert "nothing ran" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_asking_for_a_gpu_that_is_absent_fails():
    done = invoke("--target", "gpu", "--op", "header")
    assert done.exit_code == 1
    assert "skipped (not hardware)" in done.stdout


def test_a_gpu_gives_hardware_evidence(gpu):
    done = invoke("--target", "gpu", "--op", "header", "--json")
    assert done.exit_code == 0
    first = json.loads(done.stdout)["runs"][0]["series"][0]
    assert first["level"] == "hardware"
    assert torch.cuda.get_device_name(gpu) in first["by"]


@pytest.mark.parametrize(
    ("arch", "variants"),
    [
        ("sm_90a", ["", "mma", "mma_tma", "alias", "plain copies"]),
        ("sm_75", [""]),
        ("gfx942", ["", "alias", "plain copies"]),
        ("gfx1100", ["", "alias"]),
    ],
)
def test_a_gpu_runs_every_case_under_each_lowering_that_differs(monkeypatch, arch, variants):
    class StandIn:
        target = targets.find(arch)

    twins = [replace(capabilities.describe(arch), device=f"cuda:{index}") for index in (0, 1)]
    monkeypatch.setattr(capabilities, "survey", lambda: capabilities.Survey(twins, {}))
    monkeypatch.setattr(dispatch, "gpu", lambda index: StandIn)
    chosen = plan.make([arch])
    on_gpu = [job for job in chosen.jobs if job.level == "hardware"]
    assert [(job.device, job.variant) for job in on_gpu] == [("cuda:0", variant) for variant in variants]
    assert {case.id for op in chosen.ops for case in chosen.cases(on_gpu[0], op)} == {case.id for case in suite.CASES}


def test_the_default_plan_covers_the_table():
    chosen = plan.make()
    emulated = {job.target: job for job in chosen.jobs if job.level == "emulated"}
    assert set(targets.TARGETS) <= set(emulated)
    assert [emulated[name].same_as for name in ("sm_89", "gfx1151", "gfx950", "gfx1200")] == [
        *("sm_86", "gfx1100", None, None)
    ]
    compiled = {job.target for job in chosen.jobs if job.level == "compiled" and not job.variant}
    assert compiled == {name for name, target in targets.TARGETS.items() if target.vendor != "host"}
    assert "header" in chosen.ops
    for full, largest in ((False, suite.Scale.QUICK), (True, suite.Scale.FULL)):
        assert max(case.scale for case in replace(chosen, full=full).cases(emulated["host"], "softmax")) == largest


def test_opencl_on_a_cpu_is_not_hardware():
    on_pocl = [job for job in plan.make(["OpenCL"]).jobs if job.device_name.startswith("cpu")]
    if not on_pocl:
        pytest.skip("PoCL is not installed")
    assert (on_pocl[0].target, on_pocl[0].level) == ("opencl on a CPU", "emulated")


@pytest.mark.slow
def test_a_build_without_the_matrix_instructions_fails_and_an_unread_one_is_skipped(monkeypatch):
    require_inspection("gfx942")
    job = plan.Job("gfx942", "compiled")
    with monkeypatch.context() as patch:
        patch.setattr(amd, "instructions", lambda image: ["v_fma_f32"])
        for result in checks.build(job, "int8"):
            multiplies = FAMILIES["int8"].examples[result["case"]].multiplies
            expected = ("failed", "has no v_mfma instruction") if multiplies else ("passed", "")
            assert (result["status"], result["message"]) == expected
    monkeypatch.setattr(amd, "disassemblers", list)
    assert {result["status"] for result in checks.build(job, "int8")} == {"skipped"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--target", "gfx9000"], "unknown target 'gfx9000'"),
        (["--op", "rope2"], "unknown op 'rope2'"),
        (["--simulator", "."], "must be a checkout of tinygrad"),
        (["--simulator", "tinygrad", "--target", "sm_80"], "none of them is among the targets"),
        (["--merge", "file", "--workers", "2"], "--merge runs nothing"),
        (["--save", "."], "it is a folder"),
        (["--junit", "file/r.xml"], "is a file"),
        (["--save", "r", "--junit", "./r"], "named twice"),
        (["--page", "file"], "the page needs the line"),
        (["--page", "absent.md"], "No such file"),
        (["--merge"], "saved reports go with --merge"),
        (["file"], "saved reports go with --merge"),
        (["--merge", "file", "--full"], "--merge runs nothing"),
        (["--merge", "absent.json"], "cannot read absent.json"),
    ],
)
def test_wrong_usage_stops_before_the_run(tmp_path, monkeypatch, args, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run", None)
    for path in (tmp_path / "file", tmp_path / "tinygrad/test/mockgpu/amd/emu.py"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    done = invoke(*args, "--json")
    assert done.exit_code == 2
    assert cause in json.loads(done.stdout)["error"]
