"""Breaks one thing in a copy of the C++, and expects the suite to notice."""

import shutil

import pytest
import torch

import portakern as pk
from portakern import suite
from portakern.ops import templates
from portakern.runtime import settings, sources
from portakern.suite import accuracy
from portakern.suite.case import Trial

# target, the cases, file, what is there, what replaces it
FAULTS = {
    "NVIDIA lane layout": (
        "sm_80",
        "int8",
        "nvidia/atom.h",
        "e / 4 * 8 + lane % 4 * 2 + e % 2",
        "e / 4 * 2 + lane % 4 * 4 + e % 2",
    ),
    "RDNA 3 lane layout": ("gfx1100", "attention", "amd/atom.h", "duplicates ? 2 * e + lane / 16 :", "false ? 0 :"),
    "MFMA factors not swapped": (
        "gfx942",
        "attention",
        "amd/atom.h",
        "product_bf16(sum, b.word + w, a.word + w)",
        "product_bf16(sum, a.word + w, b.word + w)",
    ),
    "alias layout assumed": (
        "alias32",
        "int8",
        "common/alias_atom.h",
        "return index_[e] / 16;",
        "return lane_index() / 2;",
    ),
    "no wait for cp.async": ("sm_80", "int8", "nvidia/copy.h", "isa::cp_async_wait<Pending>();", ""),
    "no wait for loads to LDS": ("gfx942", "header", "amd/copy.h", "isa::wait_for_loads();", ""),
    "a base for each lane in a load to LDS": (
        "gfx942",
        "header",
        "amd/copy.h",
        "adjacent_lanes = wave_size",
        "adjacent_lanes = 1",
    ),
    "RDNA 3 fragment layout": ("gfx1100", "header", "amd/atom.h", "duplicates ? 2 * e + lane / 16 :", "false ? 0 :"),
    "no wait for wgmma": (
        "sm_90a",
        "attention",
        "nvidia/warpgroup_multiplier.h",
        "wgmma_wait<Pending>",
        "wgmma_wait<Pending + 1>",
    ),
    "no wait for TMA": (
        "sm_90a",
        "int8",
        "nvidia/producer_pipeline.h",
        "get<I>(pipeline_.handovers_).wait_until_full(++get<I>(acquired_))",
        "++get<I>(acquired_)",
    ),
    "no wait for an empty slot": (
        "sm_90a",
        "attention",
        "nvidia/producer_pipeline.h",
        "emptied[at.stage()].wait(",
        "void(",
    ),
    "no barrier": ("gfx1100", "int8", "common/feed_base.h", "    sync_block();", ""),
    "sums not rescaled": ("host", "attention", "lib/online_softmax.h", "x *= scores_scale[at]", "x *= 1"),
    "causal edge off by one": ("host", "attention", "attention/sequences.h", "+ right + 1,", "+ right + 2,"),
    "delta left out": ("host", "attention/gradients", "attention/prepare.h", "C::queries] = delta", "C::queries] = 0"),
    "second product not waited for": (
        "sm_90a",
        "attention",
        "pk/software_pipeline.h",
        "  if (lags) detail::wait_for<0>(team, second.result);",
        "",
    ),
    "tiles released under a product": ("sm_90a", "int8", "pk/software_pipeline.h", "step >= lag", "step >= 0"),
    "offsets read before the wait": (
        "sm_90a",
        "attention/wrong_indices",
        "attention/forward.h",
        "pk::await_earlier_kernels();",
        "",
    ),
    "last step of a product lost": ("host", "int8", "lib/product.h", "end - begin}", "end - begin - 1}"),
    "another block's scale": ("host", "int8", "lib/factors.h", "at(k / Block, line)", "at(k / Block, line ^ 1)"),
    "quantiser rounds down": ("host", "int8", "lib/quantizer.h", "fma(x, factor,", "fma(x * factor - 0.5f, 1.0f,"),
    "solve skips a block": ("host", "inverse", "lib/triangular_solve.h", "if (n > j) break", "if (n >= j) break"),
    "row's edges not summed": ("host", "softmax", "softmax/sweep.h", "add(op, body, edges)", "add(op, body)"),
}


def forget_kernels():
    for cached in (sources.header_digest, templates.kernel):
        cached.cache_clear()


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Of kernels/ and backends/, which kernels compile against until the test ends."""
    folders = [shutil.copytree(folder, tmp_path / folder.name) for folder in sources.INCLUDE_DIRS]
    monkeypatch.setattr(sources, "INCLUDE_DIRS", folders)
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path / "cache"))
    forget_kernels()
    yield folders
    forget_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_turns_the_suite_red(fault, copies):
    target, prefix, file, right, wrong = FAULTS[fault]
    (path,) = (folder / file for folder in copies if (folder / file).exists())
    text = path.read_text()
    assert right in text
    path.write_text(text.replace(right, wrong))

    cases = [case for case in suite.CASES if case.id.startswith(prefix) and case.scale == suite.Scale.QUICK]
    with pk.config(emulate=target):
        failure = next((o for o in (suite.run(case, "cpu") for case in cases) if o.status == "failed"), None)
    assert failure is not None
    assert "refused the kernel" not in failure.message


@pytest.mark.parametrize("wrong", [1.01, torch.nan, torch.inf])
def test_one_wrong_element_breaks_the_accuracy_rule(wrong):
    truth = torch.ones(1000, dtype=torch.float64)
    ours = truth.half().index_fill(0, torch.tensor(7), wrong)
    with pytest.raises(accuracy.Mismatch):
        Trial(torch.device("cpu"), 0).within(accuracy.error_share(ours, truth, truth.half()))


def test_a_write_past_the_result_is_caught():
    def overrun(trial):
        result = settings.current().settings.allocate((4,), dtype=torch.float32)
        result.as_strided((5,), (1,)).zero_()

    outcome = suite.run(suite.Case("header", "overrun", overrun, suite.Scale.QUICK), "cpu")
    assert (outcome.status, outcome.message) == ("failed", "a kernel wrote outside its tensor")
