"""Bad arguments raise before any launch, naming the argument. Ordinary ones just work."""

import inspect

import numpy
import pytest
import torch

import portakern as pk
from portakern.ops import checks

OPS = (pk.attention, pk.softmax, pk.int8_matmul, pk.chunked_inverse)
Q = torch.zeros(1, 4, 4, 64, dtype=torch.float16)
X = torch.zeros(4, 4)
INDEX = torch.arange(4)
A = torch.zeros(4, 16, dtype=torch.int8)

BAD_CALLS = [
    (lambda: pk.attention(Q[0], Q, Q), ValueError, r"q must have shape \[B, Tq, H, D\], got \[4, 4, 64\]"),
    (lambda: pk.attention(Q, Q[..., :32], Q), ValueError, "k must have q's B=1 and D=64"),
    (lambda: pk.attention(Q, Q, Q[:, :3]), ValueError, "v must have k's"),
    (lambda: pk.attention(Q, Q[:, :, :3], Q[:, :, :3]), ValueError, "k's heads must divide q's 4, got 3"),
    (lambda: pk.attention(Q, Q.bfloat16(), Q), TypeError, "k must have dtype torch.float16, .*, got torch.bfloat16"),
    (lambda: pk.attention(Q.double(), Q.double(), Q.double()), TypeError, r"cast it with q.float\(\)"),
    (lambda: pk.attention(Q, Q.to("meta"), Q), ValueError, "k must be on cpu as q is, got meta"),
    (lambda: pk.attention(Q, None, Q), TypeError, "k must be a torch tensor"),
    (lambda: pk.attention(Q, Q, Q, causal="yes"), ValueError, "causal must be"),
    (lambda: pk.attention(Q, Q, Q, scale="1"), TypeError, "scale must be a number"),
    (lambda: pk.softmax([1.0]), TypeError, "x must be a torch tensor, a NumPy array or a CuPy array, got list"),
    (lambda: pk.softmax(X.double()), TypeError, r"cast it with x.float\(\)"),
    (lambda: pk.softmax(X.long()), TypeError, "x must have dtype"),
    (lambda: pk.attention(Q, Q, Q.to_sparse()), TypeError, "v must be a dense tensor, got torch.sparse_coo"),
    (lambda: pk.attention(Q, Q, torch.nested.as_nested_tensor([Q[0]])), TypeError, "got a nested one"),
    (lambda: pk.scaled_dot_product_attention(Q, Q, Q, [True]), TypeError, "attn_mask must be a torch tensor"),
    (lambda: pk.rope(Q, X, None), TypeError, "sin must be a torch tensor"),
    (lambda: pk.chunked_inverse(X.to_sparse()), TypeError, "a must be a dense tensor"),
    (lambda: pk.softmax(X.to_sparse()), TypeError, "x must be a dense tensor"),
    (lambda: pk.softmax(X, 2), ValueError, "dim must be from -2 to 1"),
    (lambda: pk.softmax(X, [0]), TypeError, "dim must be an integer"),
    (lambda: pk.softmax(X, dtype=torch.int32), TypeError, "dtype must be"),
    (lambda: pk.softmax(X[0, :1].expand(2**30 + 1)), ValueError, r"at most 2\*\*30"),
    (lambda: pk.softmax(X, scale=float("nan")), ValueError, "scale must be a finite number"),
    (lambda: pk.softmax(X, scale=[1]), TypeError, "scale must be a number, got list"),
    (lambda: pk.softmax(X, causal="top_left"), TypeError, "causal must be True or False"),
    (lambda: pk.softmax(X[0], causal=True), ValueError, r"x must have shape \[..., Tq, Tk\]"),
    (lambda: pk.softmax(X, mask=X[:3]), ValueError, "mask must broadcast to x's shape"),
    (lambda: pk.softmax(X, mask=X.long()), TypeError, "mask must have dtype torch.bool"),
    (lambda: pk.softmax(X, mask=[True]), TypeError, "mask must be a torch tensor"),
    (lambda: pk.log_softmax(X, -3), ValueError, "dim must be from -2 to 1 for x of shape"),
    (lambda: pk.cross_entropy(X[0], INDEX), ValueError, r"logits must have shape \[N, V\]"),
    (lambda: pk.cross_entropy(X, X), TypeError, "target must have dtype torch.int32 or torch.int64"),
    (lambda: pk.cross_entropy(X, [0] * 4), TypeError, "target must be a torch tensor"),
    (lambda: pk.cross_entropy(X, INDEX[:3]), ValueError, r"target must have shape \[N\]=\[4\]"),
    (lambda: pk.cross_entropy(X[:, :0], INDEX), ValueError, "logits must have at least one class"),
    (lambda: pk.cross_entropy(X, INDEX, reduction="max"), ValueError, "reduction must be"),
    (lambda: pk.cross_entropy(X, INDEX, ignore_index=None), TypeError, "ignore_index must be an integer"),
    (lambda: pk.cross_entropy(X, INDEX, label_smoothing=2), ValueError, "label_smoothing must be a finite number"),
    (lambda: pk.int8_matmul(X, A), TypeError, "a must have dtype torch.int8"),
    (lambda: pk.int8_matmul(A, A.T), ValueError, r"b's K=4, got \[4, 16\]; b is \[N, K\]"),
    (lambda: pk.int8_matmul(A, A, torch.ones(3)), ValueError, r"scale_a must be a scalar or have shape \[4\]"),
    (lambda: pk.int8_matmul(A, A, bias=torch.ones(3)), ValueError, r"bias must have shape \[4\]"),
    (lambda: pk.int8_matmul(A, A, 2.0, out_dtype=torch.int32), TypeError, "out_dtype must be"),
    (lambda: pk.int8_matmul(*[A[:, :1].expand(4, 131072)] * 2), ValueError, "K must be under 131072"),
    (lambda: pk.chunked_inverse(X[:3]), ValueError, r"a must have shape \[..., C, C\]"),
    (lambda: pk.chunked_inverse(X, layout="bsnd"), ValueError, r"a must have shape \[B, T, H, C\]"),
    (lambda: pk.chunked_inverse(X, layout="bnsd"), ValueError, "layout must be 'contiguous' or 'bsnd'"),
    (lambda: pk.chunked_inverse(torch.zeros(129, 129)), ValueError, "at most 128, got 129"),
    (lambda: pk.chunked_inverse(X, upper="yes"), TypeError, "upper must be True or False"),
    (lambda: pk.chunked_inverse(X, cu_seqlens=INDEX), ValueError, "cu_seqlens needs layout='bsnd'"),
    (lambda: pk.chunked_inverse(Q, layout="bsnd", cu_seqlens=[0, 4]), TypeError, "cu_seqlens must be a torch tensor"),
    (lambda: pk.chunked_inverse(Q, layout="bsnd", cu_seqlens=INDEX[:0]), ValueError, "cu_seqlens must have shape"),
    (lambda: pk.chunked_inverse(Q.transpose(0, 1), layout="bsnd", cu_seqlens=INDEX), ValueError, "a must have B=1"),
    (lambda: pk.config(lowering="fast"), ValueError, "lowering must be one of auto, alias, mma"),
    (lambda: pk.config(emulate="voodoo"), ValueError, "emulate: unknown target 'voodoo'"),
    (lambda: pk.config(shared_limit=100), ValueError, "shared_limit must be at least"),
]


def second_derivative(op):
    x = X.clone().requires_grad_()
    torch.autograd.grad(op(x).sum(), x, create_graph=True)[0].sum().backward()


NOT_IMPLEMENTED = [
    lambda: second_derivative(pk.softmax),
    lambda: second_derivative(pk.chunked_inverse),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("call", NOT_IMPLEMENTED)
def test_an_option_is_never_ignored(call):
    with pytest.raises(NotImplementedError):
        call()


def test_indices_are_checked_on_request(monkeypatch):
    monkeypatch.setattr(checks, "reads_indices", lambda: True)
    assert pk.cross_entropy(X, torch.tensor([0, -100, 3, 1])).isfinite()
    with pytest.raises(ValueError, match=r"target\[3\] must be from 0 to 3, got 4"):
        pk.cross_entropy(X, INDEX + 1)
    with pytest.raises(ValueError, match="cu_seqlens must not fall"):
        pk.chunked_inverse(Q, layout="bsnd", cu_seqlens=INDEX.flip(0))


def test_mixed_devices(gpu):
    with pytest.raises(ValueError, match="b must be on cuda:0 as a is, got cpu"):
        pk.int8_matmul(A.to(gpu), A)


@pytest.mark.parametrize("op", [*OPS, pk.log_softmax, pk.cross_entropy, pk.linear_cross_entropy])
def test_twin_has_the_same_signature(op):
    assert inspect.signature(getattr(pk.reference, op.__name__)) == inspect.signature(op)


@pytest.mark.parametrize("name", ["GFX942", " gfx942 ", "gfx942:sramecc+:xnack-", "SM_90", "sm90a"])
def test_target_names_as_people_write_them(name):
    with pk.config(emulate=name):
        assert pk.softmax(X).tolist() == [[0.25] * 4] * 4


def test_numpy_in_numpy_out():
    random = numpy.random.default_rng(0)
    q = random.normal(size=(1, 9, 2, 64)).astype(numpy.float16)
    x = random.normal(size=(8, 8)).astype(">f4")[::-1]
    a = numpy.broadcast_to(random.integers(-128, 128, (5, 20), numpy.int8), (2, 5, 20))
    for op, args in zip(OPS, ((q, q, q), (x, 0, numpy.float32), (a, a[0], numpy.float32(2)), (x,)), strict=True):
        result = op(*args)
        assert isinstance(result, numpy.ndarray)
        numpy.testing.assert_allclose(result, getattr(pk.reference, op.__name__)(*args), atol=4e-3, rtol=1e-5)


def test_numpy_options():
    x, index = numpy.random.default_rng(0).normal(size=(4, 4)).astype(numpy.float32), numpy.arange(4)
    for op, args, options in (
        (pk.softmax, [x], {"mask": x > 0}),
        (pk.log_softmax, [x], {}),
        (pk.cross_entropy, [x, index], {}),
        (pk.chunked_inverse, [x[None, :, None]], {"layout": "bsnd", "cu_seqlens": index[::3]}),
    ):
        result = op(*args, **options)
        assert isinstance(result, numpy.ndarray)
        numpy.testing.assert_allclose(result, getattr(pk.reference, op.__name__)(*args, **options), rtol=1e-5)
