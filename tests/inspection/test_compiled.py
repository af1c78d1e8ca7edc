"""The vendors' real compilers build every op, and the binaries are what they should be. No GPU is needed."""

import dataclasses
import json
import os
import re
from dataclasses import replace

import pytest
import torch
from toolchains import missing, require, require_inspection, require_rocwmma
from typer.testing import CliRunner

import portakern as pk
from portakern import inspection, ops
from portakern.inspection import amd, nvidia
from portakern.ops.attention import family as attention_family
from portakern.ops.attention.family import training
from portakern.ops.family import Example
from portakern.ops.int8 import product
from portakern.runtime import compilers, manifest, sources, targets
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import hip_clang, hiprtc, nvrtc, rocwmma
from portakern.tools.cli import app

# One target of each family, and how its matrix instructions begin.
FAMILIES = {
    "sm_75": ("HMMA", "IMMA"),
    "sm_80": ("HMMA.16816", "IMMA.16832"),
    "sm_90a": ("HGMMA", "IGMMA"),
    "sm_120": ("HMMA.16816", "IMMA.16832"),
    "gfx90a": ("v_mfma",),
    "gfx942": ("v_mfma",),
    "gfx950": ("v_mfma",),
    "gfx1030": (),
    "gfx1100": ("v_wmma",),
    "gfx1201": ("v_wmma",),
}

# Holds 512 floats in each lane, across a loop.
HUNGRY = """
struct Args { float* x; int steps; };
PK_KERNEL(hungry, Args, pk::NoShared, 1024, 1) {
  float held[512];
  PK_UNROLL for (int i = 0; i < 512; ++i) held[i] = args.x[i * 1024 + pk::thread_index()];
  PK_ROLLED for (int step = 0; step < args.steps; ++step)
    PK_UNROLL for (int i = 0; i < 512; ++i) held[i] *= held[(i + 1) % 512];
  PK_UNROLL for (int i = 0; i < 512; ++i) args.x[i * 1024 + pk::thread_index()] = held[i];
}
"""

ONE_LANE_WRITES = """
struct Args { float* x; };
PK_KERNEL(total, Args, pk::NoShared, 64, 1) {
  const float sum = pk::wave_reduce(args.x[pk::thread_index()], pk::Add{});
  if (pk::lane_index() == 0) args.x[pk::wave_index()] = sum;
}
"""


def fragment_matmul(dtype=torch.float16):
    return pk.Kernel(sources.self_test_source("fragment_matmul"), "fragment_matmul", {"ELEMENT": dtype})


def has(instructions, prefixes):
    return any(name.startswith(prefixes) for name in instructions)


def cli(*args):
    return CliRunner().invoke(app, ["compile", *map(str, args)])


@pytest.mark.slow
@pytest.mark.parametrize("op", ops.FAMILIES)
@pytest.mark.parametrize("name", FAMILIES)
def test_default_kernels(name, op):
    if op == "delta_rule" and name not in ("sm_80", "sm_90a", "gfx942", "gfx1100"):
        pytest.skip("its kernels take long to build, so the other targets are left to `portakern matrix`")
    report = inspection.inspect_op(op, require_inspection(name))
    assert report.problems == []
    assert report.kernels
    for kernel in report.kernels.values():
        assert (kernel.spilled_bytes, kernel.scratch_bytes, kernel.fits, kernel.wgmma_serialised) == (0, 0, True, False)
    if op in ("attention", "int8") and FAMILIES[name]:
        assert any(has(kernel.matrix_instructions, FAMILIES[name]) for kernel in report.kernels.values())


@pytest.mark.parametrize("name", ["sm_80", "sm_90a"])
def test_tiles_are_written_in_whole_vectors(name):
    """For a 16-bit result, a 4-byte store can only be a piece of a vector that the compiler split."""
    target = require_inspection(name)
    ragged = Example("attention_backward", training(torch.float16, 60))
    for example, singly in ((ops.FAMILIES["int8"].examples["scaled bf16"], []), (ragged, ["STG.E.U16"])):
        words = nvidia.instructions(example.kernel_for(target).build(target).image)
        assert {word for word in words if word.startswith("STG")} == {"STG.E.128", *singly}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in targets.TARGETS.items() if row.vendor in ("nvidia", "amd")])
def test_every_row_builds_a_product(name):
    report = inspection.inspect_kernel(fragment_matmul(torch.int8), require_inspection(name), "any")
    assert report.problems == []
    assert bool(report.matrix_instructions) == (name != "gfx1030")


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("sm_75", None), ("sm_80", "LDGSTS"), ("gfx1100", None), ("gfx942", "global_load_lds_dword"),
     ("gfx950", "global_load_lds_dwordx4")],
)  # fmt: skip
def test_memcpy_async_is_what_the_probe_says(name, instruction):
    copies = inspection.inspect_kernel(fragment_matmul(), require_inspection(name)).async_copy_instructions
    assert has(copies, instruction) if instruction else copies == {}
    assert pk.probe(name)[0].async_copy == bool(instruction)


@pytest.mark.parametrize("name", ["sm_90a", "sm_120"])
def test_a_kernel_that_starts_early_waits_before_it_loads(name):
    target = require_inspection(name)
    image = ops.FAMILIES["attention"].examples["merge of split keys"].kernel_for(target).build(target).image
    order = [word for word in nvidia.instructions(image) if word.startswith(("ACQBULK", "LDG", "LD."))]
    assert manifest.read(image).starts_early
    assert order[0] == "ACQBULK"
    assert not manifest.read(fragment_matmul().build(target).image).starts_early


@pytest.mark.parametrize("name", ["gfx1030", "gfx1100", "gfx1201"])
def test_every_lane_takes_part_in_a_sum_that_one_lane_uses(name):
    target = require_inspection(name)
    order = amd.instructions(pk.Kernel(ONE_LANE_WRITES, "total").build(target).image)
    order = [word for word in order if word.startswith(("v_permlanex16", "v_cmpx", "s_and_saveexec"))]
    assert len(order) == 2
    assert order[0].startswith("v_permlanex16")


@pytest.mark.slow
def test_splitting_floats_on_cdna_negates_both_of_a_pair():
    """LLVM 19 took such a pair for one double, and flipped its top bit alone."""
    target = require_inspection("gfx942")
    kernel = Example("attention_backward", attention_family.training(torch.float32, 64)).kernel_for(target)
    listing = amd.listing(kernel.build(target).image)
    assert "v_pk_add_f32" in listing
    assert not re.search(r"v_xor_b32\w* v\d+, 0x80000000", listing)


def test_turing_has_bfloat16_fragments_without_the_instruction():
    report = inspection.inspect_kernel(fragment_matmul(torch.bfloat16), require_inspection("sm_75"))
    assert (report.problems, report.matrix_instructions) == ([], {})


@pytest.mark.slow
@pytest.mark.parametrize("op", ops.FAMILIES)
@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx1100"])
def test_rocwmma_alias(name, op):
    headers = require_rocwmma()
    report = inspection.inspect_op(op, require_inspection(name).restricted("alias"))
    assert headers.identity in report.compiler
    assert report.problems == []


def test_rocwmma_is_told_by_version_and_contents(tmp_path, monkeypatch):
    found = []
    for name in ("old", "patched"):
        folder = tmp_path / name / "rocwmma"
        folder.mkdir(parents=True)
        (folder / "rocwmma.hpp").write_text(f"// {name}")
        lines = (f"#define ROCWMMA_VERSION_{part}  {n}\n" for part, n in (("MAJOR", 1), ("MINOR", 5), ("PATCH", 0)))
        (folder / "rocwmma-version.hpp").write_text("".join(lines))
        monkeypatch.setenv("ROCWMMA_INCLUDE", str(folder.parent))
        found.append(rocwmma.find())
    assert all(headers.identity.startswith("rocWMMA 1.5.0 ") for headers in found)
    assert found[0].options[-1] != found[1].options[-1]


def test_absent_rocwmma_is_a_toolchain_error(tmp_path, monkeypatch):
    require(hiprtc.find)
    monkeypatch.setenv("ROCWMMA_INCLUDE", str(tmp_path))
    with pytest.raises(pk.ToolchainError, match=r"rocWMMA's headers.*install rocwmma-dev"):
        inspection.inspect_op("int8", targets.find("gfx942").restricted("alias"))


@pytest.mark.parametrize("name", ["sm_80", "gfx1100"])
def test_spills_are_found(name):
    report = inspection.inspect_kernel(pk.Kernel(HUNGRY, "hungry"), require_inspection(name))
    assert report.spilled_bytes > 0 and report.scratch_bytes > 0
    assert [problem.split()[0] for problem in report.problems] == ["spills", "uses"]


@pytest.mark.parametrize("name", ["sm_80", "gfx942"])
def test_static_shared_memory_counts_towards_the_fit(name):
    source = """extern "C" __global__ void big(int* x) {
      __shared__ int words[8192];
      words[x[0]] = 1; __syncthreads(); x[1] = words[x[2]]; }"""
    report = inspection.inspect_kernel(pk.Kernel(source, "big"), replace(require_inspection(name), shared_limit=16384))
    assert report.shared_bytes >= 32768 and not report.fits
    assert "shared memory" in report.problems[0]


def test_the_wrong_matrix_instruction_is_a_problem():
    report = inspection.inspect_kernel(fragment_matmul(), require_inspection("sm_90a"), "best")
    assert report.problems == ["has no HGMMA or IGMMA instruction"]


@pytest.mark.slow
@pytest.mark.parametrize("output", [torch.int32, torch.bfloat16])
@pytest.mark.parametrize(("M", "N", "K"), [(16, 1536, 4096), (32, 28672, 4096), (16, 2048, 28672), (64, 1536, 4096)])
def test_a_product_of_few_rows_keeps_its_wgmma_in_flight(M, N, K, output):
    target = require_inspection("sm_90a")
    kernel = product.Choice(target, 132, M, N, K, product.Form()).kernel(output)
    assert inspection.inspect_kernel(kernel, target, "best").problems == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "label"),
    [("int8", "Q4_K, M=64"), ("int8", "scaled bf16, M=16"), ("delta_rule", "backward bf16 D=128, chunks")],
)
def test_an_epilogue_whose_lanes_part_leaves_the_next_job_uniform(op, label):
    """Otherwise ptxas moves both words of each wgmma's descriptor into uniform registers, one R2UR at a time."""
    target = require_inspection("sm_90a")
    words = nvidia.instructions(ops.FAMILIES[op].examples[label].kernel_for(target).build(target).image)
    moves, products = (sum(word.startswith(kind) for word in words) for kind in ("R2UR", FAMILIES["sm_90a"]))
    assert moves < 2 * products


def test_serialised_wgmma_is_found():
    source = """extern "C" __global__ void early(float* x, unsigned long a, unsigned long b) {
      float d[4] = {x[0], x[1], x[2], x[3]};
      asm volatile("wgmma.fence.sync.aligned;");
      PK_UNROLL for (int i = 0; i < 2; ++i) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
        d[0] *= x[4];  // touches a sum that is still in flight
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      for (int i = 0; i < 4; ++i) x[i] = d[i]; }"""
    report = inspection.inspect_kernel(pk.Kernel(source, "early"), require_inspection("sm_90a"), "best")
    assert report.wgmma_serialised and "serialized" in report.problems[0]


def test_a_log_without_figures_is_not_a_pass():
    with pytest.raises(pk.ToolchainError, match="reported nothing"):
        nvidia.resources(Binary(b"", ""), "softmax")


@pytest.mark.parametrize(("name", "reader"), [("sm_80", nvidia), ("gfx942", amd)])
@pytest.mark.parametrize("found", [[], ["false"]])
def test_no_disassembly_is_not_a_pass(name, reader, found, monkeypatch):
    target = require_inspection(name)
    monkeypatch.setattr(reader, "disassemblers", lambda: iter(found))
    report = inspection.inspect_kernel(fragment_matmul(), target)
    assert report.matrix_instructions is None
    assert "instructions are unchecked" in report.problems[0]


def test_hiprtc_is_identified_by_its_release():
    compiler = require(hiprtc.find)
    major, minor, build = compiler.identity.split()[1].split(".")
    assert int(major) >= 6 and minor.isdecimal() and int(build) > 1000
    assert "(clang " in compiler.identity


def test_clang_stands_in_and_says_so(monkeypatch):
    compiler, clang = require(hiprtc.find), require(hip_clang.find)
    assert compilers.offline(targets.find("gfx942")) is compiler
    monkeypatch.setattr(compiler, "architectures", frozenset())
    assert compilers.offline(targets.find("gfx942")) is clang
    assert clang.identity.endswith("(not hipRTC)")


@pytest.mark.parametrize("name", ["gfx942", "gfx1100"])
def test_the_clang_of_the_oldest_rocm_builds_the_header(name, monkeypatch):
    if not (path := os.environ.get("PORTAKERN_OLDEST_CLANG")):
        missing("PORTAKERN_OLDEST_CLANG names no compiler")
    # Only a build without hipRTC calls these, and that needs clang 19.
    absent = ("-D__builtin_exp10f=__builtin_expf", "-D__builtin_exp10=__builtin_exp")
    monkeypatch.setattr(hiprtc, "OPTIONS", (*hiprtc.OPTIONS, *absent))
    target, compiler = require_inspection(name), hip_clang.HipClang(path, "17")
    kernel = ops.FAMILIES["attention"].examples["backward fp16 D=64"].kernel_for(target)
    words = amd.instructions(kernel.build(target, compiler).image)
    assert has(words, FAMILIES[name]) and "global_atomic_add_f32" in words


def test_a_compiler_without_cdna4s_builtins_builds_cdna3s_instructions():
    """For gfx942, no compiler has them."""
    target = replace(require_inspection("gfx942"), generation=4)
    kernel = ops.FAMILIES["attention"].examples["fp16 D=64"].kernel_for(target)
    report = inspection.inspect_kernel(kernel, target, "best")
    assert (report.problems, list(report.matrix_instructions)) == ([], ["v_mfma_f32_16x16x16_f16"])


def test_a_gpu_newer_than_the_compiler_is_an_error():
    with pytest.raises(pk.ToolchainError, match=r"cannot build for gfx9999.*newer ROCm"):
        fragment_matmul().build(targets.for_amd_gpu("gfx9999", 32), require(hiprtc.find))
    with pytest.raises(pk.ToolchainError, match=r"not for sm_990.*newer CUDA"):
        fragment_matmul().build(targets.for_nvidia_gpu(99, 0, 65536), require(nvrtc.find))


def test_a_new_minor_version_gets_a_compatible_cubin():
    compiler = require(nvrtc.find)
    unknown = replace(targets.find("sm_80"), name="sm_85")
    assert "'sm_80'" in fragment_matmul().build(unknown, compiler).log


def test_hiprtc_cannot_end_the_process():
    compiler = require(hiprtc.find)
    with pytest.raises(pk.CompileError, match="hipRTC"):
        compiler.compile("#pragma clang __debug llvm_fatal_error\n", ["--offload-arch=gfx90a"])
    with pytest.raises(pk.CompileError, match=r"(?s)refused.*broken\.cpp:1.*nonsense"):
        pk.Kernel("nonsense broken;", "broken").build("gfx942")


@pytest.mark.slow
def test_compile_saves_binaries(tmp_path):
    require_inspection("sm_90a"), require_inspection("gfx942")
    out = tmp_path / "new folder"
    result = cli("--target", "SM90", "--target", "GFX942:sramecc+:xnack-", "--op", "int8", "--out", out, "--json")
    assert result.exit_code == 0
    builds = json.loads(result.stdout)["targets"]
    assert [(build["target"], build["lowering"]) for build in builds] == [("sm_90a", "wgmma"), ("gfx942", "mfma")]
    products = [next(kernel for kernel in build["kernels"] if kernel["kernel"] == "int32") for build in builds]
    assert all(kernel["occupancy"]["waves_per_simd"] >= 2 for kernel in products)
    assert products[0]["main_loop"] is None and products[1]["main_loop"]["counts"]["products"] > 0
    table = cli("--target", "gfx942", "--op", "int8").stdout
    assert "waves on a SIMD" in table and "modelled rate" in table and "not a speed" in table
    assert sorted(map(str, out.iterdir())) == sorted(kernel["file"] for build in builds for kernel in build["kernels"])
    assert {(file.suffix, file.read_bytes()[:4]) for file in out.iterdir()} == {
        (".cubin", b"\x7fELF"),
        (".hsaco", b"\x7fELF"),
    }


@pytest.mark.parametrize(("source", "complaint"), [(HUNGRY, "spills"), ("nonsense hungry;", "refused")])
def test_compile_fails_on_a_bad_kernel(source, complaint, monkeypatch):
    require_inspection("sm_80")
    examples = {"bad": Example("hungry", lambda plan: plan.launch(pk.Kernel(source, "hungry")))}
    monkeypatch.setitem(ops.FAMILIES, "softmax", dataclasses.replace(ops.FAMILIES["softmax"], examples=examples))
    result = cli("--target", "sm_80", "--op", "softmax")
    assert result.exit_code == 1
    assert "FAILED on sm_80: softmax bad" in result.stdout and complaint in result.stdout


@pytest.mark.parametrize(
    "args",
    [(), ("--target", "gfx9"), ("--target", "host"), ("--target", "sm_80", "--op", "gemm"),
     ("--target", "sm_80", "--lowering", "fast"), ("--target", "sm_80", "--out", __file__)],
)  # fmt: skip
def test_compile_wrong_usage(args):
    assert cli(*args).exit_code == 2
