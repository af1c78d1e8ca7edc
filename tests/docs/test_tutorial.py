"""The tutorial's kernels are as portable as it says."""

import re

import pytest
import torch
from configs import FIRST_TARGETS, slow_but_for
from toolchains import require_inspection
from tutorial import CHECKS, FUSED, PAGE, PORTED, TILED, TORCH_OP, run

import portakern as pk
from portakern import inspection


def test_the_tiled_matmul_is_under_60_lines():
    assert len(TILED.splitlines()) < 60


def test_the_diff_ends_in_the_ported_kernel():
    (diff,) = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    assert "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")) in PORTED


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1201", "alias64"])
def test_emulated(target):
    with pk.config(emulate=target):
        assert run(FUSED, TILED, PORTED)["c"].any()


def test_the_torch_op_has_its_gradient_when_compiled():
    names = run(FUSED, TORCH_OP)
    x, w, bias = (names[name].float().requires_grad_() for name in ("x", "w", "bias"))
    torch.nn.functional.gelu(x @ w.T + bias).sum().backward()
    assert (names["leaf"].grad - x.grad).norm() < 2e-3 * x.grad.norm()


def test_a_missing_wait_shows_on_the_emulated_hopper():
    with pytest.raises(AssertionError, match="not close"):
        run(FUSED, TILED.replace("team.wait(sum);", "").replace("torch.testing", "# "), CHECKS)


@pytest.mark.parametrize("name", slow_but_for(FIRST_TARGETS, ["sm_80", "sm_90a", "gfx942", "gfx950", "gfx1100"]))
def test_compiled_to_matrix_instructions(name):
    target, names = require_inspection(name), run(FUSED, TILED, PORTED)
    assert inspection.inspect_kernel(names["linear_gelu"], target, "best").problems == []
    if name != "gfx950":  # which only a bare clang builds here, and that has no erff
        assert inspection.inspect_kernel(names["fused"], target, "best").problems == []
    assert inspection.inspect_kernel(names["matmul"], target, "any").problems == []
