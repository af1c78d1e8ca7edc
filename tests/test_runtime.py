"""The ops as torch ops: compiled, on other streams and threads, in graphs, and on CuPy arrays."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import portakern as pk


def make_inputs(name, device, seed):
    """On a GPU there are more jobs than blocks, so that the job counter is in play."""
    torch.manual_seed(seed)
    size = 2048 if device.type == "cuda" else 40
    if name == "attention":
        return [torch.randn(2, size, 8, 64, dtype=torch.float16, device=device) for _ in range(3)]
    if name == "int8_matmul":
        return [torch.randint(-128, 128, (2 * size, 64), dtype=torch.int8, device=device) for _ in range(2)]
    if name == "cross_entropy":
        return [torch.randn(size, 301, device=device), torch.randint(301, (size,), device=device)]
    return [torch.randn(size, 32, 32, device=device).mT / 8]


@pytest.fixture(params=["attention", "softmax", "log_softmax", "cross_entropy", "int8_matmul", "chunked_inverse"])
def name(request):
    return request.param


def test_torch_compile(name, device):
    op, inputs = getattr(pk, name), make_inputs(name, device, 0)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: op(*args), fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    assert torch.equal(compiled(*inputs), op(*inputs))


TRAINED = {
    "softmax": lambda x, index: pk.softmax(x, scale=0.5, causal=True, mask=x[0, :1]),
    "log_softmax": lambda x, index: pk.log_softmax(x, 1),
    "cross_entropy": lambda x, index: pk.cross_entropy(x[0], index, label_smoothing=0.1),
    "chunked_inverse": lambda x, index: pk.chunked_inverse(x[None], layout="bsnd", cu_seqlens=index[:3]),
}


@pytest.mark.parametrize("trained", TRAINED)
def test_torch_compile_of_both_passes(trained, device):
    x, index = torch.randn(5, 32, 32, device=device).div(8).requires_grad_(), torch.arange(32, device=device)
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    results = []
    for op in (TRAINED[trained], torch.compile(TRAINED[trained], fullgraph=True, backend=backend)):
        y = op(x, index)
        results.append((y, *torch.autograd.grad(y, x, y.detach().cos())))
    torch.testing.assert_close(*results)


def test_same_bits_wherever_the_tensors_lie(device):
    x, target = torch.randn(3, 40001, device=device), torch.arange(3, device=device)
    moved = (x.new_empty(x.numel() + start)[start:].view_as(x).copy_(x) for start in range(0, 32, 4))
    assert len({tuple(pk.cross_entropy(logits, target, reduction="none").tolist()) for logits in moved}) == 1


def test_fake_result_is_laid_out_as_the_real_one(name, device):
    inputs = make_inputs(name, device, 0)
    real, fake = getattr(pk, name)(*inputs), getattr(pk, name)(*(x.to("meta") for x in inputs))
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


def test_threads_share_a_plan(name, device):
    op, inputs = getattr(pk, name), [make_inputs(name, device, seed) for seed in range(8)]
    expected = [op(*args) for args in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda args: op(*args), inputs * 4), expected * 4))


def test_autocast(device):
    q = torch.randn(1, 8, 1, 128, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(pk.attention(q, q, q), pk.attention(*[q.bfloat16()] * 3))
        assert pk.softmax(q.bfloat16()).dtype == torch.softmax(q.bfloat16(), -1).dtype


def test_side_stream(name, gpu):
    op, inputs, late = getattr(pk, name), make_inputs(name, gpu, 0), make_inputs(name, gpu, 1)
    expected, side = op(*late), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would see the old values
        torch._foreach_copy_(inputs, late)
        result = op(*inputs)
    side.synchronize()
    assert torch.equal(result, expected)


def test_graph_replay(name, gpu):
    op, inputs, graph = getattr(pk, name), make_inputs(name, gpu, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(*inputs)
    for seed in (1, 2):
        torch._foreach_copy_(inputs, make_inputs(name, gpu, seed))
        graph.replay()
        assert torch.equal(result, op(*inputs))


def test_cupy_in_cupy_out(name, gpu):
    cupy = pytest.importorskip("cupy")
    op, inputs = getattr(pk, name), make_inputs(name, gpu, 0)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        result = op(*map(cupy.from_dlpack, inputs))
        assert isinstance(result, cupy.ndarray)
        assert (result.get() == op(*inputs).cpu().numpy()).all()


def test_a_new_length_compiles_nothing(monkeypatch):
    def attend(length):
        return pk.attention(*[torch.ones(1, length, 1, 64, dtype=torch.float16)] * 3)

    attend(200)
    monkeypatch.setattr(pk.Kernel, "build", lambda *_: pytest.fail("it compiled"))
    assert (attend(777) == 1).all()
