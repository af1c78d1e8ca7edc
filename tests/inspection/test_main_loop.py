"""Finding one turn of the main loop, in listings made by hand."""

import pytest

from portakern.inspection import main_loop
from portakern.runtime import targets
from portakern.runtime.compilers import hip_clang

PRODUCT = "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], v[0:3]"
LOAD, READ, MASK = "global_load_dword v8, v[10:11], off", "ds_read_b32 v9, v12", "v_mov_b32 v13, 0"


def listing(*lines):
    """A branch names a label, which is a line that ends in a colon."""
    code, labels = [], {}
    for line in lines:
        labels.update({line[:-1]: len(code)}) if line.endswith(":") else code.append(line)
    for n, (name, *operands) in enumerate(line.split() for line in code):
        if "branch" in name:
            code[n] = f"{name} {(labels[operands[0]] - n - 1) % 2**16}"
    return "".join(f"\t{line}  // {0x100 + 4 * n:012X}: 00000000\n" for n, line in enumerate([*code, "s_endpgm"]))


@pytest.mark.parametrize(
    ("lines", "turn"),
    [
        ((PRODUCT, "top:", READ, "s_cbranch_scc0 top"), []),
        (("top:", READ, "s_cbranch_vccz over", MASK, "over:", PRODUCT, "s_cbranch_scc0 top"), [READ, PRODUCT]),
        (("top:", "s_cbranch_vccz far", "back:", PRODUCT, "s_cbranch_scc0 top", "s_endpgm", "far:", LOAD,
          "s_branch back"), [LOAD, PRODUCT]),
        (("top:", "s_cbranch_vccz else", PRODUCT, MASK, "s_branch end", "else:", PRODUCT, "end:", "s_cbranch_scc0 top"),
         [PRODUCT]),
        (("job:", LOAD, "part:", MASK, "step:", PRODUCT, PRODUCT, "s_cbranch_scc0 step", "s_cbranch_scc0 part", PRODUCT,
          "s_cbranch_scc0 job"), [PRODUCT, PRODUCT]),
    ],
    ids=["no products", "a rare mask", "loads out of line", "two copies", "within other loops"],
)  # fmt: skip
def test_one_turn(lines, turn):
    assert main_loop.instructions(listing(*lines)) == turn


def test_counts_need_no_model(monkeypatch):
    monkeypatch.setattr(hip_clang, "llvm_tools", lambda name: iter(["false"]))
    lines = ("top:", LOAD, READ, "s_waitcnt vmcnt(0)", "s_nop 0", MASK, PRODUCT, PRODUCT, "s_cbranch_scc0 top")
    counts = {"products": 2, "vector": 1, "lds": 1, "memory": 1, "waits": 1, "scalar": 1}
    assert main_loop.describe(listing(*lines), targets.find("gfx942")) == main_loop.MainLoop(counts, 4 * 16**3, None)


def test_a_model_that_never_ends_gives_no_rate(monkeypatch, tmp_path):
    (endless := tmp_path / "llvm-mca").write_text("#!/bin/sh\nexec sleep 60\n")
    endless.chmod(0o700)
    monkeypatch.setattr(hip_clang, "llvm_tools", lambda name: iter([endless]))
    monkeypatch.setattr(main_loop, "_MOST_SECONDS", 0.1)
    loop = main_loop.describe(listing("top:", PRODUCT, "s_cbranch_scc0 top"), targets.find("gfx90a"))
    assert (loop.counts["products"], loop.modelled_rate) == (1, None)
