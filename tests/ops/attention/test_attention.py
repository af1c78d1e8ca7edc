"""Attention beyond its numerics: as a torch op, in training, as a drop-in, and with bad arguments."""

import gc
import runpy

import numpy
import pytest
import torch
from paths import ROOT
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import portakern as pk
from portakern import suite
from portakern.ops import checks
from portakern.ops.attention import tiles
from portakern.suite.accuracy import error_share
from portakern.suite.attention_gradients import deterministic


def randn(*shape, device="cpu", dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
def test_training_follows_torch(device):
    example = runpy.run_path(str(ROOT / "examples" / "train_llama.py"))
    ours, theirs = (example["train"](*ops, device.type, 50) for ops in example["OPS"].values())
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}, largest gap {example['largest_gap'](ours, theirs):.3%}")
    assert ours[-1] < 0.6 * ours[0]
    assert example["largest_gap"](ours, theirs) <= example["TOLERANCE"]


def test_compiled_forward_and_backward(device):
    def layer(q, k, sinks, mask, angles):
        q = pk.rope(q, angles.cos(), angles.sin())
        parts = [
            pk.attention(q, k, k, sinks=sinks, mask=mask, return_lse=True),
            pk.attention(q, k, q, causal=True, return_lse=True),
        ]
        out, lse = pk.merge_attention([part[0] for part in parts], [part[1] for part in parts])
        return pk.scaled_dot_product_attention(out, out, out, is_causal=True), lse

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in (20, 33):  # the second is traced with symbolic sizes
        shapes = [(1, length, 2, 64), (1, length, 2, 64), (2,), (length, length)]
        leaves, angles = (
            [randn(*shape, device=device, grad=True) for shape in shapes],
            torch.randn(length, 32, device=device),
        )
        with deterministic():
            results = [function(*leaves, angles) for function in (layer, compiled)]
            gradients = [torch.autograd.grad(out.sum() + lse.sum(), leaves) for out, lse in results]
        torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
        torch.testing.assert_close(gradients[0], gradients[1], atol=0, rtol=0)


def test_backward_keeps_the_forward_passes_settings(monkeypatch):
    q, seen, prepare = randn(1, 21, 1, 128, grad=True), [], pk.Kernel.prepared
    with pk.config(emulate="gfx942"):
        out = pk.attention(q, q, q)

    def spy(kernel, *args, **options):
        seen.append(pk.runtime.settings.current().settings.emulate)
        return prepare(kernel, *args, **options)

    monkeypatch.setattr(pk.Kernel, "prepared", spy)
    out.sum().backward()
    assert set(seen) == {"gfx942"}


def dropped(device, **options):
    """With equal scores and one-hot values, the output is the dropout mask."""
    zeros = torch.zeros(2, 128, 4, 128, dtype=torch.bfloat16, device=device)
    one_hot = torch.eye(128, dtype=torch.bfloat16, device=device)[None, :, None].expand_as(zeros)
    return pk.attention(zeros, zeros, one_hot, dropout_p=0.25, **options) == 0


def test_dropout_follows_the_generator(device):
    first, second = dropped(device), dropped(device)
    torch.manual_seed(0)
    assert torch.equal(dropped(device), first)
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.005)
    for other in (second, *(first.roll(1, dim) for dim in range(4))):  # no call, row, head or key repeats another
        assert (first & other).float().mean().item() == pytest.approx(0.25**2, abs=0.004)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_dropout_is_the_same_on_every_vendor(target):
    expected = dropped("cpu")
    torch.manual_seed(0)
    with pk.config(emulate=target):
        assert torch.equal(dropped("cpu"), expected)


def test_each_replay_of_a_graph_drops_anew(gpu):
    dropped(gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = dropped(gpu)
    first, second = [graph.replay() or mask.clone() for _ in range(2)]
    assert (first & second).float().mean().item() == pytest.approx(0.25**2, abs=0.004)


def test_a_decode_graph_follows_the_lengths(gpu):
    q, cache = randn(2, 1, 8, 128, device=gpu), randn(512, 16, 2, 128, device=gpu)
    options = {"block_table": torch.randperm(512, device=gpu).view(2, -1), "kv_lens": torch.tensor([9, 9], device=gpu)}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = pk.attention(q, cache, cache, **options)
    options["kv_lens"].copy_(torch.tensor([4000, 77]))
    graph.replay()
    assert torch.equal(out, pk.attention(q, cache, cache, **options))


@pytest.mark.parametrize("options", [{"window": (10, 0)}, {"mask": torch.arange(512) >= 384}])
def test_hidden_tiles_are_never_read(options):
    """A tile that was computed and then masked would spread its NaN."""
    q, k, v = randn(1, 100, 1, 64, grad=True), randn(1, 512, 1, 64), randn(1, 512, 1, 64)
    k[:, :256] = v[:, :256] = torch.nan
    out = pk.attention(q, k, v, **options)
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_tf32_only_where_torch_allows_it(target, device):
    q, k, v = (randn(1, 70, 1, 64, device=device, dtype=torch.float32) for _ in range(3))
    truth = pk.reference.attention(q.double(), k.double(), v.double())
    with pk.config(emulate=target):
        exact = (pk.attention(q, k, v) - truth).abs().max()
        torch.set_float32_matmul_precision("high")
        try:
            relaxed = (pk.attention(q, k, v) - truth).abs().max()
        finally:
            torch.set_float32_matmul_precision("highest")
    assert exact < 1e-6 and 2**-15 < relaxed < 2**-11  # two bf16 terms would be closer than that


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (12, 12, 64)])
def test_memory_peaks_no_higher_than_flash_attention_2(gpu, heads, kv_heads, size):
    q, k, v = (randn(2, 4096, count, size, device=gpu, grad=True) for count in (heads, kv_heads, kv_heads))

    def flash(q, k, v, causal):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch_sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True).transpose(
                1, 2
            )

    def peaks(attend):
        gc.collect()  # earlier tests' garbage, freed on the way, would hide the peak
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = attend(q, k, v, causal=True)
        forward = torch.cuda.max_memory_allocated() - before
        torch.autograd.grad(out, (q, k, v), q.detach())
        return torch.tensor([forward, torch.cuda.max_memory_allocated() - before])

    ratios = peaks(pk.attention) / peaks(flash)
    print(f"peak memory over FA-2's, forward and backward: {ratios.tolist()}")
    assert (ratios <= 1.1).all()


@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((9, 64), (12, 64), None, {"is_causal": True}),
        ((3, 9, 64), (12, 64), (9, 12), {}),
        ((2, 4, 9, 64), (2, 2, 12, 64), None, {"enable_gqa": True, "scale": 0.3}),
        ((2, 1, 9, 64), (1, 3, 12, 64), (2, 1, 1, 12), {}),
        ((2, 3, 2, 9, 64), (3, 1, 12, 64), (2, 1, 1, 9, 12), {}),
    ],
)
def test_sdpa_is_a_drop_in(query, key, mask, options):
    tensors = [randn(*shape) for shape in (query, key, key, mask) if shape]
    truth = torch_sdpa(*(x.double() for x in tensors), **options)
    ours = pk.scaled_dot_product_attention(*tensors, **options)
    assert ours.shape == truth.shape
    assert error_share(ours, truth, pk.reference.scaled_dot_product_attention(*tensors, **options)) <= 1
    torch.testing.assert_close(ours.double(), truth, atol=0.03, rtol=0)


def test_sdpa_takes_torchs_causal_bias():
    q, k = randn(1, 1, 3, 64), randn(1, 1, 9, 64)
    expected = pk.attention(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), causal=True).transpose(1, 2)
    assert torch.equal(pk.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 9)), expected)


def test_numpy_arrays():
    q, offsets = numpy.random.default_rng(0).normal(size=(9, 2, 64)).astype(numpy.float16), numpy.array([0, 4, 9])
    out, lse = pk.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=1, return_lse=True)
    merged, doubled = pk.merge_attention([out, out], (lse, lse))
    numpy.testing.assert_allclose(doubled, lse + numpy.log(2), rtol=1e-6)
    assert (pk.rope(merged[None], numpy.ones((9, 8), "f4"), numpy.zeros((9, 8), "f4")) == out).all()


Q, PAGES, TABLE = torch.zeros(2, 4, 4, 64).half(), torch.zeros(3, 16, 4, 64).half(), torch.zeros(2, 1).long()
LENGTHS, OFFSETS, ANGLES = torch.tensor([3, 4]), torch.tensor([0, 2, 4]), torch.zeros(4, 8)


def packed(offsets=OFFSETS, **options):
    return pk.attention(Q[0], Q[0], Q[0], **{"cu_seqlens_q": offsets, "cu_seqlens_k": OFFSETS, **options})


def paged(q=Q, pages=PAGES, table=TABLE, lengths=LENGTHS):
    return pk.attention(q, pages, pages, block_table=table, kv_lens=lengths)


BAD_CALLS = [
    (lambda: pk.attention(Q, Q, Q, window=5), TypeError, "window must be a pair"),
    (lambda: pk.attention(Q, Q, Q, window=(-2, 0)), ValueError, "window's sides must be at least 0"),
    (lambda: pk.attention(Q, Q, Q, dropout_p=1.5), ValueError, "dropout_p must be a finite number from 0 to 1"),
    (lambda: pk.attention(Q, Q, Q, softcap=-1), ValueError, "softcap must be"),
    (lambda: pk.attention(Q, Q, Q, scale=torch.nan), ValueError, "scale must be"),
    (lambda: pk.attention(Q, Q, Q, mask=torch.ones(2, 4)), ValueError, r"mask must broadcast to .*\[2, 4, 4, 4\]"),
    (lambda: pk.attention(Q, Q, Q, mask=torch.ones(4).long()), TypeError, "mask must have dtype"),
    (lambda: pk.attention(Q, Q, Q, sinks=torch.ones(3)), ValueError, r"sinks must have shape \[4\]"),
    (lambda: pk.attention(Q, Q, Q, alibi_slopes=[1.0] * 4), TypeError, "alibi_slopes must be a torch tensor"),
    (lambda: pk.attention(Q, Q, Q, kv_lens=LENGTHS[:1]), ValueError, "kv_lens must have length 2"),
    (lambda: pk.attention(Q, Q, Q, kv_lens=LENGTHS.float()), TypeError, "kv_lens must have dtype torch.int32 or"),
    (lambda: pk.attention(*[torch.zeros(1, 1, 1, 577)] * 3), ValueError, "head sizes must be from 1 to 576"),
    (lambda: packed(cu_seqlens_k=None), ValueError, "cu_seqlens_q needs cu_seqlens_k, or block_table"),
    (lambda: packed(mask=torch.ones(4, 4)), ValueError, "mask cannot go with cu_seqlens_q"),
    (lambda: packed(OFFSETS[:2]), ValueError, "cu_seqlens_k must have length 2"),
    (lambda: paged(lengths=None), ValueError, "block_table needs kv_lens"),
    (lambda: paged(pages=PAGES[:, :8]), ValueError, "page size must be a multiple of 16, got 8"),
    (lambda: paged(Q.clone().requires_grad_()).sum().backward(), NotImplementedError, "paged cache has no backward"),
    (lambda: pk.attention(Q, Q, Q, alibi_slopes=randn(4, grad=True)), NotImplementedError, "gets no gradient"),
    (lambda: pk.scaled_dot_product_attention(Q, Q[:, :2], Q[:, :2]), ValueError, "unless enable_gqa=True"),
    (lambda: pk.merge_attention([Q], []), ValueError, "sequences of one length"),
    (lambda: pk.merge_attention([Q], [torch.zeros(2, 4)]), ValueError, r"lses\[0\] must have shape \[2, 4, 4\]"),
    (lambda: pk.rope(Q, ANGLES[:3], ANGLES[:3]), ValueError, "a row for each of x's 4 tokens"),
    (lambda: pk.rope(Q, *[torch.zeros(4, 64)] * 2), ValueError, "at most D / 2 = 32 columns"),
]

BAD_INDICES = [
    (lambda: packed(torch.tensor([0, 3, 2])), "cu_seqlens_q must not fall"),
    (lambda: packed(torch.tensor([0, 3, 5])), r"cu_seqlens_q\[2\] must be from 0 to 4, got 5"),
    (lambda: paged(lengths=LENGTHS + 13), r"kv_lens\[1\] must be from 0 to 16, got 17"),
    (lambda: paged(table=TABLE + 3), r"block_table\[0, 0\] must be from 0 to 2, got 3"),
    (lambda: pk.rope(Q, ANGLES, ANGLES, positions=torch.arange(4) + 1), r"positions\[3\] must be from 0 to 3"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
def test_split_tiles_work_where_the_rule_does_not_choose_them(monkeypatch, capsys, target):
    monkeypatch.setattr(tiles, "_suits_splitting", lambda *_: True)
    monkeypatch.setenv("PORTAKERN_EXPLAIN", "1")
    (case,) = (case for case in suite.CASES if case.id == "attention/gradients[dtype=float32,D=64,Tq=70,causal=True]")
    with pk.config(emulate=target):
        outcome = suite.run(case, "cpu")
    assert outcome.status == "passed", outcome.message
    assert capsys.readouterr().err.count("splits=True") == 2


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("PORTAKERN_CHECK", "1")
    checks.reads_indices.cache_clear()
    yield
    checks.reads_indices.cache_clear()


@pytest.mark.parametrize(("call", "message"), BAD_INDICES, ids=[message for _, message in BAD_INDICES])
def test_indices_are_checked_on_request(checking, call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unused_table_entries_pass_the_check(checking):
    assert not paged(table=torch.tensor([[0, -1], [2, 99]])).any()
