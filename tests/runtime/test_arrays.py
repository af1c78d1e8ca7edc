"""Arrays of other libraries, in and out."""

import sys

import numpy
import pytest
import torch

import portakern as pk
from portakern.runtime import arrays

strict = pytest.importorskip("array_api_strict")

ADD_ONE = pk.Kernel('extern "C" __global__ void add_one(float* x) { x[threadIdx.x] += 1; }', "add_one")
X = numpy.random.default_rng(0).standard_normal((6, 40), dtype=numpy.float32)
EXPECTED = pk.reference.softmax(X.astype(numpy.float64))


class Producer:
    """DLPack and nothing more."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


@pytest.mark.parametrize("wrap", [numpy.asarray, strict.asarray, Producer])
def test_memory_is_shared(wrap):
    view = X[1:, ::2]
    assert arrays.to_tensor("x", wrap(view)).data_ptr() == view.ctypes.data


def test_an_array_api_library_gets_its_own_kind():
    result = pk.softmax(strict.asarray(X))
    assert type(result) is type(strict.asarray(X))
    numpy.testing.assert_allclose(numpy.from_dlpack(result), EXPECTED, rtol=1e-5)


def test_a_bare_producer_gets_a_tensor(device):
    result = pk.softmax(Producer(torch.tensor(X, device=device)))
    assert result.device == device
    numpy.testing.assert_allclose(result.cpu(), EXPECTED, rtol=1e-5)


def test_a_producer_of_bfloat16():
    x = torch.tensor(X).bfloat16()
    assert torch.equal(pk.softmax(Producer(x)), pk.softmax(x))


@pytest.mark.parametrize("wrap", [numpy.asarray, strict.asarray, Producer])
def test_negative_strides(wrap):
    numpy.testing.assert_allclose(numpy.from_dlpack(pk.softmax(wrap(X[::-1]))), EXPECTED[::-1], rtol=1e-5)


def test_every_op_takes_them():
    def same(op, *tensors):
        assert torch.equal(torch.from_dlpack(op(*(strict.asarray(x.numpy()) for x in tensors))), op(*tensors))

    x, whole = torch.tensor(X), torch.tensor(X).mul(30).to(torch.int8)
    q = x.view(1, 3, 2, 40)
    same(pk.attention, q, q, q)
    same(pk.rope, q, x[:3, :20], x[3:, :20])
    same(pk.cross_entropy, x, torch.arange(6))
    same(pk.int8_matmul, whole, whole)
    same(lambda x, w: pk.int8_linear(x, pk.quantize(w)), x, x)
    same(pk.chunked_inverse, x[:, :6])


def test_a_kernel_writes_in_place_but_not_to_what_is_read_only():
    x = numpy.zeros(3, numpy.float32)
    ADD_ONE(strict.asarray(x), grid=1, block=3)
    assert x.tolist() == [1, 1, 1]
    x.flags.writeable = False
    with pytest.raises(ValueError, match="is written to"):
        ADD_ONE(strict.asarray(x), grid=1, block=3)


def test_bfloat16_of_ml_dtypes(monkeypatch):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    result = pk.softmax(X.astype(bfloat16)[:, ::2])
    assert result.dtype == bfloat16
    assert result.astype(numpy.float32).tolist() == pk.softmax(torch.tensor(X).bfloat16()[:, ::2]).tolist()
    assert pk.softmax(X, dtype=bfloat16).dtype == bfloat16
    monkeypatch.delitem(sys.modules, "ml_dtypes")
    with pytest.raises(TypeError, match="import ml_dtypes"):
        pk.softmax(X, dtype=torch.bfloat16)


def test_a_trained_parameter_beside_an_array():
    layer = pk.nn.Int8Linear.from_linear(torch.nn.Linear(40, 8))
    assert layer(X).tolist() == layer(torch.tensor(X)).tolist()


def test_a_weight_is_quantised_on_cupys_stream(gpu):
    cupy = pytest.importorskip("cupy")
    x = torch.tensor(X, device=gpu)
    expected = pk.int8_linear(x, pk.quantize(x)).tolist()
    torch.cuda._sleep(10**8)  # whatever lands on torch's stream now comes too late
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(X)
        assert pk.int8_linear(array, pk.quantize(array)).tolist() == expected


def test_jax():
    jax = pytest.importorskip("jax.numpy")
    result = pk.softmax(jax.asarray(X))
    assert isinstance(result, jax.ndarray)
    numpy.testing.assert_allclose(result, EXPECTED, rtol=1e-5)
    assert pk.softmax(jax.asarray(X, jax.bfloat16)).dtype == jax.bfloat16
