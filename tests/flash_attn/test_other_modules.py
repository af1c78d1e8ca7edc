"""What programs import from flash-attn beside its attention functions, and its way to check dropout."""

import pytest
import torch
from packaging.version import Version
from torch.nn import functional

import portakern as pk
from portakern import flash_attn as fa
from portakern.flash_attn import bert_padding, flash_attn_interface
from portakern.flash_attn.layers import rotary
from portakern.flash_attn.losses.cross_entropy import CrossEntropyLoss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_interface_module_has_every_function():
    assert all(getattr(flash_attn_interface, name) is getattr(fa, name) for name in fa.__all__)
    assert Version(fa.__version__) >= Version("2.6")  # from which programs pass softcap


def test_returned_probabilities_give_the_result_of_dropout(device):
    q, k, v = torch.randn(3, 2, 140, 1, 128, device=device, dtype=torch.bfloat16)
    mask = torch.arange(140, device=device) < torch.tensor([[140], [9]], device=device)
    (q, indices, offsets, longest, used), (k, *_), (packed_v, *_) = (
        bert_padding.unpad_input(x, mask) for x in (q, k, v)
    )
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 140, 149], 140, [140, 9])
    out, _, weights = fa.flash_attn_varlen_func(
        q, k, packed_v, offsets, offsets, 140, 140, 0.25, return_attn_probs=True
    )
    assert weights.shape == (2, 1, 140, 140)
    assert (weights[0] < 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    expected = (weights.float().clamp(min=0) / 0.75 @ v.float().transpose(1, 2)).transpose(1, 2)
    torch.testing.assert_close(bert_padding.pad_input(out, indices, 2, 140).float(), expected, atol=0.02, rtol=0)


def turned(x, first, dim=16, sign=0):
    """By complex numbers. With a sign, as XPos scales a table of 12 positions."""
    positions, pairs = torch.arange(x.shape[1])[:, None, None] + first, torch.arange(0, dim, 2) / dim
    factors = torch.polar(((pairs + 0.4) / 1.4) ** (sign * (positions - 6) / 8), positions * 10000.0**-pairs)
    rotated = torch.complex(*x[..., :dim].chunk(2, -1)) * factors
    return torch.cat([rotated.real, rotated.imag, x[..., dim:]], -1)


@pytest.mark.parametrize("xpos", [False, True])
def test_rotary_embedding(xpos):
    layer, leaf = (
        rotary.RotaryEmbedding(16, scale_base=8 if xpos else None),
        torch.randn(2, 5, 3, 2, 24).requires_grad_(),
    )
    q, k, v = leaf.clone().unbind(2)
    expected = torch.stack([turned(q, 7, sign=xpos), turned(k, 7, sign=-xpos), v], 2)
    results = (
        layer(leaf.clone(), seqlen_offset=7),
        layer(leaf.flatten(2, 3).clone(), seqlen_offset=torch.tensor([7, 7]), num_heads_q=2).view(leaf.shape),
        torch.cat([x.view(2, 5, -1, 2, 24) for x in layer(q.clone(), leaf[:, :, 1:].clone(), 7)], 2),
    )
    results += (layer(leaf, seqlen_offset=7),)  # last, as it changes the leaf
    torch.testing.assert_close(leaf, expected)
    upstream = torch.randn_like(leaf)
    for result in results:
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, leaf, upstream, True) for x in (result, expected)))


def test_rotary_positions_restart_in_a_packed_batch():
    x, (cos, sin) = torch.randn(7, 2, 24), torch.randn(2, 9, 8)
    ours = rotary.apply_rotary_emb(
        x, cos, sin, seqlen_offsets=torch.tensor([1, 0, 4]), cu_seqlens=torch.tensor([0, 3, 3, 7])
    )
    rows = torch.tensor([1, 2, 3, 4, 5, 6, 7])
    torch.testing.assert_close(ours, rotary.apply_rotary_emb_torch(x[None], cos[rows], sin[rows])[0])
    torch.testing.assert_close(ours, pk.reference.rope(x[None], cos, sin, positions=rows)[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_with_a_scale_and_a_z_loss(reduction):
    logits, target = torch.randn(5, 301, requires_grad=True), torch.tensor([3, -100, 0, 300, 7])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    loss, z_loss = CrossEntropyLoss(**options, logit_scale=0.7, lse_square_scale=0.01, return_z_loss=True)(
        logits, target
    )
    expected_z = 0.01 * (0.7 * logits).logsumexp(1).square() * (target >= 0)
    expected_z = expected_z.sum() / 4 if reduction == "mean" else expected_z
    expected = functional.cross_entropy(0.7 * logits, target, **options) + expected_z
    torch.testing.assert_close((loss, z_loss), (expected, expected_z))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (loss, expected)))
