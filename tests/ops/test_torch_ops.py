"""Every op as a torch op: registered, compiled, exported, and under each of torch's modes."""

import io
from pathlib import Path

import pytest
import torch
from op_calls import CALLS, TRAINED, assert_same, both_passes
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import portakern as pk
from portakern.flash_attn import flash_attn_func
from portakern.suite.attention_gradients import deterministic

LENGTH, OTHER_LENGTHS = 21, (35, 50)

each_call = pytest.mark.parametrize("name", CALLS)
each_trained_call = pytest.mark.parametrize("name", TRAINED)


@pytest.fixture(autouse=True)
def repeatable():
    """Gradients can then be compared bit for bit, and torch fills all new memory with NaN.

    A second graph for one function is an error.
    """
    torch.compiler.reset()
    with deterministic(), torch._dynamo.config.patch(error_on_recompile=True):
        yield


def seeded(function, inputs):
    torch.manual_seed(1)
    return both_passes(function, inputs)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each registered op that is called."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "portakern":
            self.arguments[op] = args
        return op(*args, **(kwargs or {}))


def recorded(name, device):
    with Recorder() as recorder:
        both_passes(CALLS[name], CALLS[name].inputs(LENGTH, device, learning=True))
    return recorder.arguments


@pytest.mark.slow
@each_call
def test_opcheck(name, device):
    for op, args in recorded(name, device).items():
        is_gradient = op.name().endswith(("_backward", "_gradient"))  # and these have none of their own
        args = tree_map_only(
            torch.Tensor, lambda x, fixed=is_gradient: x.detach().requires_grad_(x.requires_grad and not fixed), args
        )
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_calls_reach_every_registered_op():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("portakern::")}
    assert {op.name() for name in CALLS for op in recorded(name, "cpu")} == registered


@pytest.mark.slow
@each_call
def test_one_graph_serves_every_length(name, device):
    call = CALLS[name]
    compiled = torch.compile(lambda *inputs: call(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (LENGTH, *OTHER_LENGTHS):
        inputs = call.inputs(length, device, learning=True)
        assert_same(seeded(compiled, inputs), seeded(call, inputs))


# An op, the call whose first inputs it can take, and how many.
WITH_DEFAULTS = {
    pk.attention: ("attention", 3),
    flash_attn_func: ("attention", 3),
    pk.scaled_dot_product_attention: ("scaled_dot_product_attention", 3),
    pk.rope: ("rope", 3),
    pk.softmax: ("log_softmax", 1),
    pk.log_softmax: ("log_softmax", 1),
    pk.cross_entropy: ("cross_entropy", 2),
    pk.linear_cross_entropy: ("linear_cross_entropy", 3),
    pk.int8_matmul: ("int8_matmul", 3),
    pk.int8_linear: ("int8_linear", 4),
    pk.chunked_inverse: ("chunked_inverse", 1),
}


@pytest.mark.parametrize("op", WITH_DEFAULTS, ids=lambda op: op.__name__)
def test_an_op_is_compiled_by_itself(op, device):
    """The compiler then has symbols for its default arguments."""
    compiled, (name, count) = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager"), WITH_DEFAULTS[op]
    for length in (LENGTH, OTHER_LENGTHS[0]):
        inputs = CALLS[name].inputs(length, device)[:count]
        if op is pk.int8_linear:
            inputs[1:] = [pk.Int8Weight(*inputs[2:], 200)]
        assert_same(compiled(*inputs), op(*inputs))


def test_a_window_that_follows_the_length_needs_no_new_graph(device):
    def attend(q, k, v):
        return (pk.attention(q, k, v, window=(q.shape[1] // 2, 0), scale=q.shape[-1] ** -0.25),)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (LENGTH, *OTHER_LENGTHS):
        inputs = CALLS["attention"].inputs(length, device)
        assert_same(compiled(*inputs), attend(*inputs))


def test_a_length_that_depends_on_the_data(device):
    def loss(logits, target):
        kept = (target % 2 == 0).nonzero()[:, 0]
        return (pk.cross_entropy(pk.log_softmax(logits[kept]), target[kept]),)

    inputs = CALLS["cross_entropy"].inputs(LENGTH, device, learning=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(seeded(torch.compile(loss, fullgraph=True, backend="aot_eager"), inputs), seeded(loss, inputs))


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.slow
@each_call
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_saved_and_serves_any_length(name, strict, device):
    call, length, file = CALLS[name], torch.export.Dim("length"), io.BytesIO()
    inputs, longer = call.inputs(LENGTH, device), call.inputs(OTHER_LENGTHS[0], device)

    def dimension(size, longer_size):
        return None if size == longer_size else length if size == LENGTH else torch.export.Dim.AUTO

    shapes = tuple(tuple(map(dimension, x.shape, y.shape)) for x, y in zip(inputs, longer, strict=True))
    torch.export.save(torch.export.export(Model(call), tuple(inputs), dynamic_shapes=(shapes,), strict=strict), file)
    file.seek(0)
    assert_same(seeded(torch.export.load(file).module(), longer), seeded(call, longer))


def test_an_export_saved_by_a_release_finds_its_ops():
    for line in Path(__file__).with_name("released_schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        today = getattr(torch.ops.portakern, released.name.partition("::")[2]).default._schema
        assert today.is_backward_compatible_with(released), line


def test_an_export_still_refuses_a_size_past_the_limit():
    shapes = (((None, torch.export.Dim("width")),),)
    exported = torch.export.export(Model(pk.softmax), (torch.zeros(1, 5),), dynamic_shapes=shapes).module()
    with pytest.raises(ValueError, match=r"at most 2\*\*30"):
        exported(torch.zeros(1, 1).expand(1, 2**30 + 1))


@each_call
def test_meta_results_are_laid_out_as_the_real_ones(name, device):
    real, meta = (
        [
            (x.shape, x.stride(), x.dtype)
            for x in both_passes(CALLS[name], CALLS[name].inputs(LENGTH, at, learning=True))
        ]
        for at in (device, "meta")
    )
    assert meta == real


@each_call
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_modes_without_gradients(name, mode, device):
    call = CALLS[name]
    expected = seeded(call, call.inputs(LENGTH, device))
    with mode():
        inputs = call.inputs(LENGTH, device, learning=True)
        torch.manual_seed(1)
        results = call(*inputs)
    assert_same(results, expected)
    assert not any(result.requires_grad for result in results)


@each_trained_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits(name, reentrant, device):
    call = CALLS[name]

    def gradients(function):
        inputs = call.inputs(LENGTH, device, learning=True)
        sum(result.float().sin().sum() for result in function(*inputs)).backward()
        return [inputs[n].grad for n in call.learnt]

    assert_same(gradients(lambda *inputs: checkpoint(call, *inputs, use_reentrant=reentrant)), gradients(call))


@each_call
def test_deterministic_mode_repeats_its_bits_and_changes_no_result(name, device):
    call = CALLS[name]
    inputs = call.inputs(2100 if device.type == "cuda" else 100, device, learning=True)
    first = seeded(call, inputs)
    for seed in (1, 2):
        with pk.config(shuffle_lanes=seed):
            assert_same(seeded(call, inputs), first)
    with deterministic(False):
        torch.manual_seed(1)
        results = call(*inputs)
    assert_same(results, first[: len(results)])


def test_attention_is_deterministic_on_request(device):
    """With the keys in several tiles, the two ways of summing the queries' gradient differ in their bits."""

    def passes(**options):
        return both_passes(lambda *qkv: (pk.attention(*qkv, **options),), inputs)

    inputs = [x.float().requires_grad_() for x in CALLS["attention"].inputs(150, device)]
    expected = passes()
    with deterministic(False):
        assert_same(passes(deterministic=True), expected)
        assert not torch.equal(passes()[1], expected[1])


# Products take autocast's dtype, as torch's do. So do no other inputs.
FACTORS = {name: (0, 1, 2) for name in CALLS if "attention" in name and "merge" not in name} | {"int8_linear": (0,)}
FACTORS |= {name: (0, 1) for name in CALLS if "linear_cross_entropy" in name}


@each_call
@pytest.mark.parametrize("compiles", [False, True])
def test_autocast(name, compiles, device):
    call, factors = CALLS[name], FACTORS.get(name, ())
    inputs = call.inputs(LENGTH, device, learning=True)
    wide = [x.detach().float().requires_grad_(x.requires_grad) if n in factors else x for n, x in enumerate(inputs)]

    def cast(*inputs):
        with torch.autocast(device.type, torch.bfloat16):
            return call(*inputs)

    ours = seeded(torch.compile(cast, fullgraph=True, backend="aot_eager") if compiles else cast, wide)
    if name.endswith("softmax") and device.type == "cuda":  # where torch's own softmax gives fp32
        assert ours[0].dtype == torch.float32
        torch.testing.assert_close(ours[0].bfloat16(), call(*inputs)[0])
    else:
        assert_same(ours, seeded(lambda *xs: call(*(x.to(y.dtype) for x, y in zip(xs, inputs, strict=True))), wide))


@pytest.mark.slow
def test_inductor(device):
    """One graph of the ops between torch's own, as the compiler is slow to start."""

    def model(x, cos, sin, positions):
        q = pk.rope(2 * x, cos, sin, positions=positions)
        out = pk.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True)
        return (pk.cross_entropy(pk.log_softmax(out[0, 0]), positions),)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in (LENGTH, OTHER_LENGTHS[0]):
        inputs = CALLS["rope"].inputs(length, device, learning=True)
        torch.testing.assert_close(seeded(compiled, inputs), seeded(model, inputs))


@each_trained_call
def test_a_tangent_is_refused_and_not_dropped(name):
    first, *others = CALLS[name].inputs(LENGTH, "cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        CALLS[name](forward_ad.make_dual(first, torch.ones_like(first)), *others)


@each_trained_call
def test_a_view_whose_sign_is_only_a_flag(name, device):
    """As the imaginary part of a conjugate is."""
    first, *others = CALLS[name].inputs(LENGTH, device)
    assert_same(seeded(CALLS[name], [torch._neg_view(-first), *others]), seeded(CALLS[name], [first, *others]))


@pytest.mark.parametrize("name", ["attention", "log_softmax", "chunked_inverse"])
def test_vmap(name, device):
    samples = [CALLS[name].inputs(LENGTH, device, seed) for seed in range(2)]
    expected = [torch.stack(parts) for parts in zip(*(CALLS[name](*inputs) for inputs in samples), strict=True)]
    assert_same(list(torch.vmap(CALLS[name].__call__)(*map(torch.stack, zip(*samples, strict=True)))), expected)


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", [pk.softmax, pk.log_softmax])
def test_a_shortcut_serves_only_calls_like_the_first(op, device):
    x, twin = torch.randn(8, 8, device=device).bfloat16(), getattr(pk.reference, op.__name__)
    moved = x.new_empty(65)[1:].view(8, 8).copy_(x)
    for like_x in (x, x, x.T, x[:1].expand(8, 8), moved, torch._neg_view(x), x.half(), x.cpu()):
        torch.testing.assert_close(op(like_x), twin(like_x.float()).to(like_x.dtype))
    assert op(x.to("meta")).is_meta
    assert_same(torch.vmap(op)(x[None]), op(x)[None])
    with torch.no_grad():
        op(leaf := x.clone().requires_grad_())
    assert op(leaf).requires_grad
    with Recorder() as recorder:
        op(x)
    with Functions() as functions:
        op(x)
    assert list(recorder.arguments) == [torch.ops.portakern.softmax.default] == functions.seen[-1:]
    with torch.autocast(device.type):
        assert op(x).dtype == (torch.float32 if device.type == "cuda" else x.dtype)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        op(forward_ad.make_dual(x, x))
    with pytest.raises(TypeError, match="dense"):
        op(x.to_sparse())
    assert "portakern::softmax" in str(torch.jit.trace(lambda x: op(x), x).graph)
