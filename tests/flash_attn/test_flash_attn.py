"""`portakern.flash_attn`. Shapes are shared where they can be, because each new kernel takes seconds to compile."""

import inspect

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import portakern as pk
from portakern import flash_attn as fa
from portakern.ops import checks
from portakern.suite.accuracy import error_share, require_equal
from portakern.suite.case import Trial, widened

HALF = torch.float16
COMMON = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {COMMON}",
    "flash_attn_qkvpacked_func": f"qkv, {COMMON}",
    "flash_attn_kvpacked_func": f"q, kv, {COMMON}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {COMMON}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {COMMON}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {COMMON}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


@pytest.fixture
def trial(device):
    trial = Trial(device, 0)
    yield trial
    trial.check_guards()


def written_out(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)


def test_signatures_are_flash_attention_2s():
    assert {name: written_out(getattr(fa, name)) for name in fa.__all__} == SIGNATURES
    assert written_out(pk.reference.flash_attn_with_kvcache) == SIGNATURES["flash_attn_with_kvcache"]


def require_match(trial, ours, twin, qkv):
    """Of the result and the gradient."""
    upstream = trial.normal(*qkv.shape[:-3], *qkv.shape[-2:], dtype=HALF)

    def results(function, dtype):
        leaf = qkv.detach().to(dtype).requires_grad_()
        out = function(leaf)
        return out.detach(), *torch.autograd.grad(out, leaf, upstream.to(dtype))

    compared = zip(results(ours, HALF), results(twin, torch.float64), results(twin, HALF), strict=True)
    for factor, three in zip((2, 3), compared, strict=True):
        trial.within(error_share(*three, factor))


@pytest.mark.parametrize(
    "form",
    [
        lambda qkv, *rest: fa.flash_attn_func(*qkv.unbind(2), *rest),
        lambda qkv, *rest: fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest),
        fa.flash_attn_qkvpacked_func,
    ],
    ids=["apart", "kv", "qkv"],
)
def test_dense_with_every_option(trial, form):
    slopes = trial.tensor([0.1, 0.3], torch.float32)
    options = {"scale": 0.3, "causal": True, "window": (5, 0), "softcap": 2.0, "alibi_slopes": slopes}
    require_match(
        trial,
        lambda qkv: form(qkv, 0.0, 0.3, True, (5, -7), 2.0, slopes),
        lambda qkv: pk.reference.attention(*qkv.unbind(2), **options),
        trial.normal(2, 12, 3, 2, 32, dtype=HALF),
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda qkv, cu, **rest: fa.flash_attn_varlen_func(*qkv.unbind(1), cu, cu, 9, 9, **rest),
        lambda qkv, cu, **rest: fa.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], cu, cu, 9, 9, **rest),
        lambda qkv, cu, **rest: fa.flash_attn_varlen_qkvpacked_func(qkv, cu, 9, **rest),
    ],
    ids=["apart", "kv", "qkv"],
)
def test_varlen(trial, form):
    cu = trial.tensor([0, 3, 3, 12], torch.int32)
    require_match(
        trial,
        lambda qkv: form(qkv, cu, causal=True),
        lambda qkv: pk.reference.attention(*qkv.unbind(1), cu_seqlens_q=cu, cu_seqlens_k=cu, causal=True),
        trial.normal(12, 3, 2, 32, dtype=HALF),
    )


def test_varlen_over_pages(trial):
    q, pages = trial.normal(5, 2, 32, dtype=HALF), trial.normal(4, 16, 2, 32, dtype=HALF)
    cu_q, cu_k, table = (trial.tensor(x, torch.int32) for x in ([0, 2, 5], [0, 20, 27], [[3, 1], [0, 2]]))
    out, lse, _ = fa.flash_attn_varlen_func(
        q, pages, pages, cu_q, cu_k, 3, 20, causal=True, return_attn_probs=True, block_table=table
    )
    keys = torch.cat([pages[3], pages[1, :4], pages[0, :7]])
    truth, baseline = (
        pk.reference.attention(*qkv, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=True, return_lse=True)
        for qkv in (widened((q, keys, keys)), (q, keys, keys))
    )
    for three in zip((out, lse), truth, baseline, strict=True):
        trial.within(error_share(*three))


def cache_problem(trial, kind="dense", capacity=32, rotary=True, tokens=3, **options):
    """Whatever lies outside a sequence holds NaN."""
    ends, starts = [15, 6], [4, 0] if "leftpad" in kind else [0, 0]
    table = [[3, 1], [0, 2]] if kind == "paged" else [[2], [0]] if "rows" in kind else [[0], [1]]
    size = 16 if kind == "paged" else capacity
    caches = [trial.normal(4, size, 2, 32, dtype=HALF).fill_(torch.nan) for _ in range(2)]
    for cache in caches:
        for pages, start, end in zip(table, starts, ends, strict=True):
            cache[pages[0], start:end] = trial.normal(end - start, 2, 32, dtype=HALF)
    q, k, v = trial.normal(2, tokens, 3, 2, 32, dtype=HALF).unbind(2)
    given = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, **options}
    indices = {"cache_seqlens": ends}
    if kind == "paged":
        indices["block_table"] = table
    if "rows" in kind:
        indices["cache_batch_idx"] = [2, 0]
    if "leftpad" in kind:
        indices["cache_leftpad"] = starts
    if rotary:
        angles = trial.normal(32, 8, dtype=torch.float32, scale=3)
        given.update(rotary_cos=angles.cos().half(), rotary_sin=angles.sin().half())
    return {**{name: trial.tensor(values, torch.int32) for name, values in indices.items()}, **given}


def outcome(function, given):
    given = {name: value.clone() if name.endswith("_cache") else value for name, value in given.items()}
    return *function(**given, return_softmax_lse=True), given["k_cache"], given["v_cache"]


def require_twin_agrees(trial, given):
    twin = pk.reference.flash_attn_with_kvcache
    results = outcome(fa.flash_attn_with_kvcache, given), outcome(twin, widened(given)), outcome(twin, given)
    assert results[0][0].isfinite().all()
    for three in zip(*results, strict=True):
        trial.within(error_share(*three))


@pytest.mark.parametrize("options", [{"causal": True}, {"rotary_interleaved": False}, {"rotary": False, "tokens": 1}])
@pytest.mark.parametrize(
    ("kind", "capacity"),
    [("dense", 20), ("paged", 32), ("rows", 32), ("rows", 20), ("leftpad", 20), ("rows, leftpad", 32)],
)
def test_kvcache(trial, kind, capacity, options):
    require_twin_agrees(trial, cache_problem(trial, kind, capacity, **options))


def test_kvcache_with_every_option(trial):
    slopes = trial.tensor([[0.1, 0.3], [0.2, 0.0]], torch.float32)
    options = {"softmax_scale": 0.3, "window_size": (12, 1), "softcap": 2.0, "alibi_slopes": slopes, "num_splits": 2}
    require_twin_agrees(trial, cache_problem(trial, "leftpad", **options))


def test_kvcache_with_one_length_or_none(trial):
    given = cache_problem(trial, causal=True)
    require_twin_agrees(trial, {**given, "cache_seqlens": 5})
    full = {name: given[name][:, :6] for name in ("k_cache", "v_cache")}
    require_twin_agrees(trial, {"q": given["q"], **full})


def test_decoding_step_by_step_is_causal_attention_with_interleaved_rope(trial):
    given = cache_problem(trial, tokens=4)
    q, k, v, cos, sin = (given[name] for name in ("q", "k", "v", "rotary_cos", "rotary_sin"))
    caches = given["k_cache"], given["v_cache"]
    steps = [
        fa.flash_attn_with_kvcache(q[:, a:b], *caches, k[:, a:b], v[:, a:b], cos, sin, a, causal=True)
        for a, b in ((0, 2), (2, 3), (3, 4))
    ]
    q, k = (pk.rope(x, cos, sin, interleaved=True) for x in (q, k))
    require_equal(caches[0][:2, :4], k)
    truth, baseline = (pk.reference.attention(*qkv, causal=True) for qkv in (widened((q, k, v)), (q, k, v)))
    trial.within(error_share(torch.cat(steps, 1), truth, baseline))


@pytest.mark.parametrize("capacity", [32, 20])
def test_a_wrong_row_gives_nan_and_writes_nothing(trial, capacity):
    given = cache_problem(trial, "rows", capacity)
    expected, _, expected_cache, _ = outcome(fa.flash_attn_with_kvcache, given)
    expected[1], expected_cache[0] = torch.nan, given["k_cache"][0]
    given["cache_batch_idx"][1] = 4
    require_equal(fa.flash_attn_with_kvcache(**given), expected)
    require_equal(given["k_cache"], expected_cache)


@pytest.mark.parametrize(
    ("kind", "capacity"), [("dense", 20), ("paged", 32), ("rows", 32), ("rows", 20), ("leftpad", 20)]
)
def test_a_full_cache_loses_no_token_in_silence(trial, kind, capacity):
    given = cache_problem(trial, kind, capacity, rotary=False)
    for name in ("k_cache", "v_cache"):
        given[name].nan_to_num_()
    expected, before = outcome(fa.flash_attn_with_kvcache, given)[0], given["k_cache"].clone()
    expected[0] = torch.nan
    with pytest.raises(ValueError, match=f"3 new tokens do not fit a cache that holds {capacity}"):
        fa.flash_attn_with_kvcache(**{**given, "cache_seqlens": capacity - 2})
    require_equal(given["k_cache"], before)
    for length in (capacity - 2, capacity, 2**31 - 1, -1):
        given["cache_seqlens"][0] = length
        require_equal(outcome(fa.flash_attn_with_kvcache, given)[0], expected)
    given["cache_seqlens"][0] = capacity - 3
    require_twin_agrees(trial, given)


def test_checked_indices(trial, monkeypatch):
    monkeypatch.setattr(checks, "reads_indices", lambda: True)
    given = cache_problem(trial, "paged", rotary=False)
    require_twin_agrees(trial, given)
    with pytest.raises(ValueError, match=r"cache_seqlens\[0\] must be from 0 to 29, got 30"):
        fa.flash_attn_with_kvcache(**{**given, "cache_seqlens": torch.full_like(given["cache_seqlens"], 30)})
    given["block_table"][0, 1] = 4
    with pytest.raises(ValueError, match=r"block_table.*\[0, 1\] must be from 0 to 3, got 4"):
        fa.flash_attn_with_kvcache(**given)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda g: {"v": None}, ValueError, "both or neither"),
        (lambda g: {"k": None, "v": None}, ValueError, "rotary_cos and rotary_sin need k and v"),
        (lambda g: {"cache_seqlens": None}, ValueError, "need cache_seqlens"),
        (lambda g: {"cache_seqlens": 1.5}, TypeError, "cache_seqlens must be an integer"),
        (lambda g: {"cache_seqlens": g["cache_seqlens"][:1]}, ValueError, r"cache_seqlens must have shape \[B\]"),
        (lambda g: {"k": g["k"].float()}, TypeError, "k must have dtype torch.float16"),
        (lambda g: {"v": g["v"][:, :2]}, ValueError, "v must have shape"),
        (lambda g: {"q": g["q"][:, :, :1]}, ValueError, "heads must divide"),
        (lambda g: {"q": [1.0]}, TypeError, "q must be a torch tensor"),
        (lambda g: {"k_cache": g["k_cache"][:1], "v_cache": g["v_cache"][:1]}, ValueError, "a row for each"),
        (lambda g: {"v_cache": g["v_cache"][:1].expand(4, -1, -1, -1)}, ValueError, "must not be expanded"),
        (lambda g: {"rotary_sin": g["rotary_sin"][:, :4]}, ValueError, "one shape"),
        (lambda g: {"alibi_slopes": g["q"].new_ones(3)}, ValueError, "alibi_slopes must have shape"),
        (lambda g: {"window_size": 4}, TypeError, "window_size must be a pair"),
        (lambda g: {"block_table": g["cache_seqlens"], "cache_leftpad": g["cache_seqlens"]}, ValueError, "dense cache"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(trial, change, error, message):
    given = cache_problem(trial)
    before = given["k_cache"].clone()
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(**{**given, **change(given)})
    require_equal(given["k_cache"], before)


def test_other_refusals():
    x = torch.zeros(1, 4, 2, 2, 32)
    with pytest.raises(ValueError, match=r"qkv must have shape \[B, T, 3, H, D\]"):
        fa.flash_attn_qkvpacked_func(x)
    with pytest.raises(TypeError, match="cu_seqlens_k must be a torch tensor"):
        fa.flash_attn_varlen_kvpacked_func(x[0, :, 0], x[0], torch.tensor([0, 4]), None, 4, 4)


def test_numpy_caches_are_written_in_place():
    given = cache_problem(Trial(torch.device("cpu"), 0))
    expected, _, expected_cache, _ = outcome(fa.flash_attn_with_kvcache, given)
    arrays = {name: value.numpy() for name, value in given.items()}
    np.testing.assert_array_equal(fa.flash_attn_with_kvcache(**arrays), expected.numpy())
    np.testing.assert_array_equal(arrays["k_cache"], expected_cache.numpy())
    with pytest.raises(ValueError, match="k_cache is written to"):
        fa.flash_attn_with_kvcache(**{**arrays, "k_cache": arrays["k_cache"][::-1]})


def test_the_append_is_a_torch_op(trial):
    given = cache_problem(trial, "paged")
    given.update({name: given[name].nan_to_num() for name in ("k_cache", "v_cache")})
    names = ("k_cache", "v_cache", "k", "v", "cache_seqlens", "block_table", "rotary_cos", "rotary_sin")
    for ends in ((), (torch.zeros_like(given["cache_seqlens"]),)):
        arguments = (*(given[name].clone() for name in names), True, *ends)
        torch.library.opcheck(torch.ops.portakern.cache_append.default, arguments)
    version = given["k_cache"]._version
    fa.flash_attn_with_kvcache(**given)
    assert given["k_cache"]._version > version
    with torch.inference_mode():
        require_twin_agrees(trial, given)


@pytest.mark.parametrize("kind", ["paged", "rows, leftpad"])
def test_kvcache_compiles_whole(trial, kind):
    given = cache_problem(trial, kind, causal=True)
    given = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    compiled = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for ours, expected in zip(outcome(compiled, given), outcome(fa.flash_attn_with_kvcache, given), strict=True):
        require_equal(ours, expected)


def test_deterministic_reaches_the_backward_pass(trial):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.portakern.attention_backward.default:
                asked.append(args[[argument.name for argument in func._schema.arguments].index("repeatable")])
            return func(*args, **(kwargs or {}))

    asked, qkv = [], trial.normal(1, 12, 3, 2, 32, dtype=HALF).requires_grad_()
    with Spy():
        for deterministic in (False, True):
            fa.flash_attn_qkvpacked_func(qkv, deterministic=deterministic).sum().backward()
    assert asked == [False, True]


def test_a_captured_step_follows_the_lengths(gpu):
    given = cache_problem(Trial(gpu, 0), "paged", tokens=1)
    fa.flash_attn_with_kvcache(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa.flash_attn_with_kvcache(**given)
    given["cache_seqlens"] += 1
    expected, _, expected_cache, _ = outcome(fa.flash_attn_with_kvcache, given)
    graph.replay()
    require_equal(out, expected)
    require_equal(given["k_cache"], expected_cache)
