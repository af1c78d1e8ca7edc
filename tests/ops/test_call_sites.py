"""Every op wherever it is called from: other streams, threads and GPUs, graphs, odd views, and short of memory."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_calls import CALLS, TRAINED, assert_same, both_passes

import portakern as pk
from portakern.runtime import settings
from portakern.suite.attention_gradients import deterministic

# Dropout's seed comes from a generator that threads share, and that a graph's replay moves on.
UNSEEDED = [name for name in CALLS if "dropout" not in name]


@pytest.fixture(autouse=True)
def repeatable():
    with deterministic():
        yield


@pytest.fixture(params=UNSEEDED)
def call(request):
    return CALLS[request.param]


def inputs_of(call, device, seed=0, learning=True):
    """On a GPU there are more jobs than blocks, so that the job counter is in play."""
    return call.inputs(9000 if device.type == "cuda" else 21, device, seed, learning)


def refill(inputs, others):
    with torch.no_grad():
        for tensor, other in zip(inputs, others, strict=True):
            tensor.copy_(other)


def test_side_stream(call, gpu):
    inputs, late = inputs_of(call, gpu), inputs_of(call, gpu, 1)
    expected, side = both_passes(call, late), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would see the old values
        refill(inputs, late)
        results = both_passes(call, inputs)
    side.synchronize()
    assert_same(results, expected)


COPY = """
struct Args {
  pk::Tensor<pk::uint8, 1> to, from;
  int delay;
  static constexpr bool pk_starts_early = true;
};
PK_KERNEL(copy, Args, pk::NoShared, 256, 1) {
  if (!HASTY) pk::await_earlier_kernels();
  pk::uint32 noise = 1;
  for (int n = 0; n < args.delay; ++n) noise ^= noise << 13, noise ^= noise >> 17;
  if (noise == 0) return;  // never, but the compiler cannot tell
  for (int i = pk::thread_index(); i < args.to.size[0]; i += 256) *args.to.at(i) = *args.from.at(i);
}"""
SLOW_COPY, HASTY_COPY = (pk.Kernel(COPY, "copy", {"HASTY": hasty}) for hasty in (False, True))


def refill_slowly(inputs, others):
    """Unlike torch's kernels, this one lets the next be launched while it runs."""
    for pair in zip(inputs, others, strict=True):
        SLOW_COPY(*(x.as_strided([x.numel()], [1]).view(torch.uint8) for x in pair), 1_000_000, grid=1)


def test_a_kernel_that_is_launched_early_waits_for_its_inputs(call, gpu):
    inputs, late = (call.inputs(100, gpu, seed) for seed in (0, 1))
    call(*inputs)  # so that the next call is queued at once
    refill_slowly(inputs, late)
    results = call(*inputs)
    torch.cuda.synchronize()
    assert_same(results, call(*late))


def test_one_that_does_not_wait_would_show(gpu):
    if torch.version.hip or torch.cuda.get_device_capability(gpu) < (9, 0):
        pytest.skip("kernels start early from Hopper on")
    early, late, seen = (torch.full([8], value, dtype=torch.uint8, device=gpu) for value in (1, 2, 0))
    HASTY_COPY(seen, seen, 0, grid=1)
    refill_slowly([early], [late])
    HASTY_COPY(seen, early, 0, grid=1)
    assert seen.tolist() == [1] * 8


@pytest.mark.parametrize("mode", [deterministic, lambda: deterministic(False)], ids=["deterministic", "fast"])
def test_graph_replay(call, mode, gpu):
    """A launch on the default stream, or a wait, would spoil the capture."""
    inputs, graph, side = inputs_of(call, gpu), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with mode():
        with torch.cuda.stream(side):  # torch's own backward pass must have run once before a capture
            both_passes(lambda x: (x.sum(),), [torch.ones(2, device=gpu, requires_grad=True)])
        with torch.cuda.graph(graph):
            results = both_passes(call, inputs)
        for seed in (1, 2):
            fresh = inputs_of(call, gpu, seed)
            refill(inputs, fresh)
            graph.replay()
            expected = both_passes(call, fresh) if mode is deterministic else call(*fresh)
            assert_same(results[: len(expected)], expected)


def test_graphs_of_the_compiler(call, gpu):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: call(*inputs), fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # it warms up, records, and then replays
        inputs = inputs_of(call, gpu, seed, learning=False)
        assert_same(compiled(*inputs), call(*inputs))


@pytest.mark.parametrize("name", TRAINED)
def test_each_pass_on_a_new_thread(name, device):
    """Such a thread has no current context."""

    def on_new_thread(function, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    def gradients(run):
        inputs = inputs_of(CALLS[name], device)
        run(sum(result.sum() for result in run(CALLS[name], *inputs)).backward)
        return [inputs[n].grad for n in CALLS[name].learnt]

    assert_same(gradients(on_new_thread), gradients(lambda function, *args: function(*args)))


def test_threads_share_a_plan(call, device):
    inputs = [inputs_of(call, device, seed) for seed in range(4)]
    expected = [both_passes(call, args) for args in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda args: both_passes(call, args), inputs * 3)), expected * 3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees fewer than two GPUs")
def test_the_tensors_gpu_is_not_the_current_one(call):
    other = torch.device("cuda", 1)
    with torch.cuda.device(other):
        expected = both_passes(call, inputs_of(call, other))
    with torch.cuda.device(0):
        results = both_passes(call, inputs_of(call, other))
        assert torch.cuda.current_device() == 0
    assert_same(results, expected)


def test_views_that_start_one_element_in(call, device):
    """An input that is read element by element may be summed in another order."""
    inputs = inputs_of(call, device)
    moved = [x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x.detach()) for x in inputs]
    moved = [view.requires_grad_(x.requires_grad) for view, x in zip(moved, inputs, strict=True)]
    torch.testing.assert_close(both_passes(call, moved), both_passes(call, inputs))


def test_same_bits_wherever_the_tensors_lie(device):
    x, target = torch.randn(3, 40001, device=device), torch.arange(3, device=device)
    moved = (x.new_empty(x.numel() + start)[start:].view_as(x).copy_(x) for start in range(0, 32, 4))
    assert len({tuple(pk.cross_entropy(logits, target, reduction="none").tolist()) for logits in moved}) == 1


@pytest.mark.parametrize("name", ["log_softmax", "cross_entropy", "int8_matmul", "chunked_inverse", "attention"])
def test_cupy_in_cupy_out(name, gpu):
    cupy = pytest.importorskip("cupy")
    inputs = [x.half() if x.dtype == torch.bfloat16 else x for x in inputs_of(CALLS[name], gpu, learning=False)]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        result = CALLS[name](*map(cupy.from_dlpack, inputs))[0]
        assert isinstance(result, cupy.ndarray)
        assert (result.get() == CALLS[name](*inputs)[0].cpu().numpy()).all()


# ---- Out of memory


def test_a_result_that_no_memory_holds(device):
    x = torch.zeros(1, 1, device=device)
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory") as caught:
        pk.softmax(x.expand(2**26, 2**30))
    assert caught.type is (torch.OutOfMemoryError if device.type == "cuda" else RuntimeError)
    assert pk.softmax(x).item() == 1


def test_memory_runs_out_at_each_allocation_in_turn(call):
    """While a plan is made, and while one runs. Nothing is left in a state that spoils the next call."""
    inputs = call.inputs(21, "cpu", learning=True)
    expected, granted = both_passes(call, inputs), [0]

    def allocate(*args, **options):
        granted[0] -= 1
        if granted[0] == -1:
            raise torch.OutOfMemoryError("out of memory")
        return torch.empty(*args, **options)

    def survives_failure(number, allocator):
        with settings.override(allocate=allocator):
            granted[0] = number
            try:
                both_passes(call, inputs)
            except torch.OutOfMemoryError:
                assert_same(both_passes(call, inputs), expected)
                return True
        return False

    # Plans belong to their settings, so with a new allocator they are all made again.
    unplanned = itertools.takewhile(lambda n: survives_failure(n, lambda *a, **k: allocate(*a, **k)), range(99))
    planned = itertools.takewhile(lambda n: survives_failure(n, allocate), range(99))
    failures = len(list(unplanned)), survives_failure(-1, allocate), len(list(planned))
    assert 99 > failures[0] >= failures[2] > 0


def test_a_full_gpu(call, gpu):
    inputs = inputs_of(call, gpu)
    expected, ballast, size = both_passes(call, inputs), [], 2**34
    gc.collect()
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved(gpu) + 2**26) / torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(share, gpu)  # other processes may be using the GPU
    try:
        while size:
            try:
                ballast.append(torch.empty(size, dtype=torch.uint8, device=gpu))
            except torch.OutOfMemoryError:
                size //= 2
        with pytest.raises(torch.OutOfMemoryError):
            call(*inputs)
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
    assert_same(both_passes(call, inputs), expected)
