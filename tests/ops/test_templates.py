"""Emulated targets share a kernel that has no tiles, which must be what each would have built for itself."""

import pytest

import portakern as pk
from portakern.ops import FAMILIES
from portakern.runtime import targets
from portakern.runtime.compilers import cxx


@pytest.mark.parametrize("name", ["sm_75", "sm_90a", "gfx942", "gfx1100", "alias64"])
@pytest.mark.parametrize(("op", "example"), [("softmax", "fp32 long"), ("int8", "IQ4_XS to int8")])
def test_the_shared_binary_is_the_targets_own(name, op, example):
    target = targets.find(name)
    kernel = FAMILIES[op].examples[example].kernel_for(target)
    assert kernel.build(target, cxx.find()).image == pk.Kernel.build(kernel, target, cxx.find()).image


def test_it_is_built_once(monkeypatch, tmp_path):
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path))
    for target in map(targets.find, ("gfx90a", "gfx942", "alias64")):
        FAMILIES["attention"].examples["bf16 rope"].kernel_for(target).build(target, cxx.find())
    assert len(list(tmp_path.iterdir())) == 1
