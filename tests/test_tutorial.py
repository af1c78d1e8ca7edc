"""The tutorial's kernels are as portable as it says."""

import re
from pathlib import Path

import pytest
from toolchains import require_inspection

import portakern as pk
from portakern import inspection

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
TILED, CHECKS, PORTED = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run(*blocks):
    names = {}
    exec("\n".join(blocks), names)
    return names


def test_the_tiled_matmul_is_under_60_lines():
    assert len(TILED.splitlines()) < 60


def test_the_diff_ends_in_the_ported_kernel():
    (diff,) = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    assert "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")) in PORTED


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx1201", "alias64"])
def test_emulated(target):
    with pk.config(emulate=target):
        assert run(TILED, PORTED)["c"].any()


def test_a_missing_wait_shows_on_the_emulated_hopper():
    with pytest.raises(AssertionError, match="not close"):
        run(TILED.replace("team.wait(sum);", "").replace("torch.testing", "# "), CHECKS)


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", "gfx942", "gfx950", "gfx1100"])
def test_compiled_to_matrix_instructions(name):
    target, names = require_inspection(name), run(TILED, PORTED)
    assert inspection.inspect_kernel(names["linear_gelu"], target, "best").problems == []
    assert inspection.inspect_kernel(names["matmul"], target, "any").problems == []
