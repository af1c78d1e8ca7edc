"""hipRTC's machine code on tinygrad's simulator. PORTAKERN_SIMULATOR names the checkout."""

import os
from pathlib import Path

import pytest
import torch
from toolchains import require, require_module

import portakern as pk
from portakern import suite
from portakern.runtime import dispatch, self_test, settings
from portakern.runtime.compilers import hiprtc
from portakern.runtime.drivers import simulator
from portakern.tools.matrix import plan, runner

FIRST_OF_EACH_OP = {case.op: case for case in reversed(suite.CASES) if case.scale == suite.Scale.QUICK}
CASES = [case for op, case in FIRST_OF_EACH_OP.items() if op != "header"]


@pytest.fixture
def hip():
    require(hiprtc.find)
    require_module("elftools")
    require_module("msgpack")


@pytest.fixture
def checkout(hip):
    if not os.environ.get("PORTAKERN_SIMULATOR"):
        pytest.skip("PORTAKERN_SIMULATOR does not name a checkout of tinygrad")
    return Path(os.environ["PORTAKERN_SIMULATOR"])


@pytest.fixture
def gfx942(checkout):
    with settings.override(emulate="gfx942", simulator=checkout):
        yield dispatch.site_of(torch.device("cpu")).device


def run(body, size=64, **launch):
    data = torch.zeros(size, dtype=torch.int32)
    source = f"struct Args {{ int* data; }};\nPK_KERNEL(k, Args, pk::NoShared, 64, 1) {{ {body} }}"
    pk.Kernel(source, "k")(data, **{"grid": 1, **launch})
    return data.tolist()


def still_works():
    return run("args.data[pk::thread_index()] = pk::lane_index();") == list(range(64))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.parametrize("target", simulator.FAMILIES)
def test_suite(checkout, target, case):
    with settings.override(emulate=target, simulator=checkout):
        outcome = suite.run(case, "cpu")
    if outcome.status == "unsupported":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize("target", simulator.FAMILIES)
def test_a_kernel_sees_its_geometry(checkout, target):
    body = """
      if (pk::block_index(1) != 2 || pk::thread_index(1) != 3 || pk::block_index() || pk::thread_index()) return;
      for (int axis = 0; axis < 3; ++axis)
        args.data[axis] = pk::block_count(axis), args.data[3 + axis] = pk::block_size(axis);"""
    with settings.override(emulate=target, simulator=checkout):
        assert run(body, 6, grid=(2, 3, 1), block=(8, 4, 2)) == [2, 3, 1, 8, 4, 2]


@pytest.mark.parametrize("target", simulator.FAMILIES)
def test_a_kernel_finds_its_globals(checkout, target):
    body = "static const int table[] = {2, 3, 5, 7, 11, 13, 17, 19}; args.data[0] = table[args.data[0] + 6];"
    with settings.override(emulate=target, simulator=checkout):
        assert run(body, 1, block=1) == [17]


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_the_self_test_passes(checkout, target):
    with settings.override(emulate=target, simulator=checkout):
        site = dispatch.site_of(torch.device("cpu"))
        assert self_test.wrong_answers(site.device, site.target) == []


def test_a_missing_instruction_is_named(gfx942):
    outcome = suite.run(FIRST_OF_EACH_OP["header"], "cpu")
    assert (outcome.status, outcome.message) == ("unsupported", "the simulator lacks global_load_lds_dword")


@pytest.mark.parametrize(
    ("instruction", "form"),
    [
        ("v_cvt_f16_f32 v130, v0", "v_cvt_f16_f32.* with registers from v128 up"),
        ("v_cvt_f32_f16_sdwa v130, -v0 src0_sel:WORD_1", "v_cvt_f32_f16.* with SDWA's sign modifiers"),
        ("ds_write_b32 v130, a0", "ds_write_b32 with operands in accumulation registers"),
    ],
)
def test_an_instruction_that_it_would_misread_is_refused(gfx942, instruction, form):
    with pytest.raises(NotImplementedError, match=form):
        run(f'asm volatile("{instruction}" ::: "v130");')


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_scratch_is_refused_only_where_waves_would_share_it(checkout, target):
    body = """
      int own[4];
      auto* in_scratch = (volatile __attribute__((address_space(5))) int*)own;
      in_scratch[args.data[0]] = 7, args.data[1] = in_scratch[0];"""
    with settings.override(emulate=target, simulator=checkout):
        assert run(body, 2, block=1) == [0, 7]
        with pytest.raises(NotImplementedError, match="k uses scratch"):
            run(body, 2)


def test_changed_code_is_reported(checkout):
    series = runner.run(plan.make(["gfx1100"], ["header"], checkout=checkout))["series"][-1]
    assert series["level"] == "simulated"
    assert {result["status"] for result in series["results"]} == {"passed"}
    assert "buffer_gl0_inv replaced by s_nop" in series["results"][0]["departures"]


def test_a_stray_write_is_caught(gfx942):
    with pytest.raises(pk.DeviceError, match="wrote outside its results"):
        run("args.data[pk::thread_index() + 1] = 1;")


def test_a_crash_costs_one_launch(gfx942):
    with pytest.raises(pk.DeviceError, match="the simulator crashed with signal 11"):
        run("*reinterpret_cast<volatile __attribute__((address_space(1))) int*>(4096) = 1;")
    assert still_works()


def test_a_launch_has_a_time_limit(gfx942, monkeypatch):
    assert still_works()
    with monkeypatch.context() as patch, pytest.raises(pk.DeviceError, match="did not finish in 2 s"):
        patch.setattr(simulator, "SECONDS_FOR_A_LAUNCH", 2)
        run("args.data[0] = 1;", grid=10**7)
    assert still_works()


def test_a_simulator_that_does_not_start_is_a_missing_toolchain(hip, tmp_path):
    source = tmp_path / "test" / "mockgpu" / "amd" / "emu.py"
    source.parent.mkdir(parents=True)
    (tmp_path / "test" / "__init__.py").touch()
    source.write_text("raise ImportError('no LLVM here')")
    with (
        settings.override(emulate="gfx942", simulator=tmp_path),
        pytest.raises(pk.ToolchainError, match="no LLVM here"),
    ):
        still_works()


@pytest.mark.parametrize("library", ["llvm-22/lib/libLLVM.so.22.1", "x86_64-linux-gnu/libLLVM-22.so"])
def test_llvms_library_is_found_under_its_prefix_or_where_debian_keeps_it(library, tmp_path):
    for name in (library, "x86_64-linux-gnu/libLLVM-14.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert simulator._llvm_library(tmp_path / "llvm-22") == tmp_path / library
    assert simulator._llvm_library(tmp_path / "llvm-21") is None
