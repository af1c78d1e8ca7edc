"""The chunked inverse in use: in the gated delta rule, and beside FLA's."""

import runpy

import pytest
import torch
from paths import ROOT

import portakern as pk

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "gated_delta_rule.py"))


def test_the_chunked_delta_rule_is_the_recurrence(device):
    torch.manual_seed(0)
    inputs = [x.requires_grad_() for x in EXAMPLE["make_inputs"](device, T=150)]
    ours, truth = EXAMPLE["chunked"](*inputs), EXAMPLE["recurrent"](*(x.double() for x in inputs))
    upstream = torch.randn_like(ours)
    results = [(y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))) for y in (ours, truth)]
    for result, exact in zip(*results, strict=True):
        assert (result - exact).abs().max() <= 2e-5 * exact.abs().max()


@pytest.mark.parametrize(("C", "offsets"), [(16, None), (64, None), (32, [0, 1, 65, 200]), (64, [0, 1, 65, 200])])
def test_agrees_with_fla(gpu, C, offsets):
    solve_tril = pytest.importorskip("fla.ops.utils").solve_tril
    torch.manual_seed(0)
    lengths = torch.tensor(offsets or [0, 200]).diff().tolist()
    row_in_chunk = torch.cat([torch.arange(length, device=gpu) % C for length in lengths])
    below_diagonal = torch.arange(C, device=gpu) < row_in_chunk[:, None, None]  # FLA needs zeros elsewhere
    a = torch.randn(1 if offsets else 2, 200, 4, C, device=gpu) / C * below_diagonal
    cu_seqlens = offsets and torch.tensor(offsets, dtype=torch.int32, device=gpu)
    ours = pk.chunked_inverse(a, layout="bsnd", cu_seqlens=cu_seqlens)
    torch.testing.assert_close(ours, solve_tril(a, cu_seqlens=cu_seqlens), atol=1e-5, rtol=0)
