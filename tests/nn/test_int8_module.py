"""Int8Linear behaves as a module should, or says that it cannot."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from quantized import distance, int8_names
from torch import nn
from torch.nn.utils import parametrizations, prune

import portakern as pk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def floats(count=1):
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(count)))


def int8(**options):
    return pk.nn.Int8Linear.from_linear(nn.Linear(128, 128), **options)


X = torch.randn(3, 128, generator=torch.Generator().manual_seed(1))
EDITS = [
    "layer.weight.data += d",
    "layer.weight.data = d",
    "layer.weight.data.copy_(d)",
    "layer.weight += d",
    "layer.weight[0] = 0",
    "layer.weight[d > 0] = 0",
    "layer.weight[:, :5].zero_()",
    "layer.weight.detach().T[0].mul_(2)",
    "layer.weight.reshape(-1).chunk(2)[1].zero_()",
    "layer.weight.float().contiguous().zero_()",
    "layer.weight.detach().numpy()[0] = 0",
    "torch.add(d, d, out=layer.weight)",
    "torch._foreach_add_([layer.weight], [d])",
    "nn.init.xavier_uniform_(layer.weight)",
    "layer.weight = nn.Parameter(d)",
    "layer.weight.requires_grad = True",
    "layer.weight.requires_grad_()",
    "layer.load_state_dict({'weight': d}, strict=False)",
    "torch.func.functional_call(layer, {'weight': d}, d)",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_raises(mode):
    layer, silent = int8(), []
    before = layer(X)
    for edit in EDITS:
        try:
            with mode():
                exec(edit, {"layer": layer, "d": torch.randn(128, 128), "torch": torch, "nn": nn})
            silent.append(edit)
        except (RuntimeError, ValueError) as error:
            assert any(words in str(error) for words in ("cannot be changed", "read-only", "layer is int8")), edit
    assert silent == []
    assert torch.equal(layer(X), before)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_as_a_tensor(mode):
    layer, other = int8(), nn.Linear(128, 128)
    truth = layer.int8_weight.dequantize()
    with mode():
        weight = layer.weight
        assert weight.T[3:5].tolist() == truth.T[3:5].tolist()
        assert (weight.detach().numpy() == truth.numpy()).all()
        for copied in (weight.clone(), copy.deepcopy(weight.data), pickle.loads(pickle.dumps(weight)), weight.double()):
            assert torch.equal(copied.add_(1).float(), truth + 1)
        assert torch.equal(weight.T.reshape(-1).add_(1), truth.T.flatten() + 1)
        assert torch.equal(nn.functional.linear(X, weight, layer.bias), layer(X))
    other.weight.data = layer.weight.data
    assert torch.equal(other.weight, truth)
    other.weight = nn.Parameter(layer.weight.detach())
    assert type(other.weight) is nn.Parameter
    assert torch.equal(other.weight.data.add_(1), truth + 1)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.weight.data = layer.weight
    with pytest.raises(NotImplementedError, match="no floats in memory"):
        layer.weight.data_ptr()
    (gradient,) = torch.autograd.grad(((x := X.clone().requires_grad_()) @ layer.weight.T).sum(), x)
    torch.testing.assert_close(gradient[0], truth.sum(0))


def test_a_conv1ds_weight_keeps_its_shape():
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(16, 128)
    layer = pk.nn.Int8Linear.from_linear(conv)
    assert distance(layer.weight, conv.weight) < 0.02
    assert distance(nn.functional.linear(X[:, :16], layer.weight), X[:, :16] @ conv.weight.T) < 0.02
    assert type(layer.to_linear()) is type(conv)
    assert torch.equal(layer.to_linear().weight, layer.weight)


def test_hooks_and_attributes_are_kept():
    model, gradients = floats(), []
    model[0].gain = 3
    model[0].register_forward_pre_hook(lambda _, args, kwargs: ((args[0].flip(-1),), kwargs), with_kwargs=True)
    handle = model[0].register_forward_hook(lambda layer, _, y: y * layer.gain)
    model[0].register_full_backward_hook(lambda _, to_input, to_output: gradients.append(to_input[0]))
    truth = model(X)
    y = pk.quantize_model(model)(X.clone().requires_grad_())
    y.sum().backward()
    assert 0 < distance(y, truth) < 0.02
    assert len(gradients) == 1
    handle.remove()
    assert torch.equal(model(X) * 3, y)


@pytest.mark.parametrize(
    "alter",
    [
        lambda linear: setattr(linear, "forward", lambda x: 2 * nn.Linear.forward(linear, x)),
        lambda linear: setattr(linear, "forward", nn.Linear(128, 128).forward),
        lambda linear: linear.register_buffer("gain", torch.ones(1)),
        lambda linear: linear.register_state_dict_post_hook(lambda *_: None),
    ],
)
def test_a_layer_that_would_lose_something_is_left_alone(alter):
    model = floats(2)
    alter(model[0])
    with pytest.warns(UserWarning, match=r"50% .* stay in floats.*\*\.weight"):
        assert int8_names(pk.quantize_model(model)) == {"1"}
    with pytest.raises(TypeError, match="must be a plain linear layer"):
        pk.nn.Int8Linear.from_linear(model[0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrise",
    [
        lambda linear: [prune.l1_unstructured(linear, name, 0.5) for name in ("weight", "bias")],
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_a_reparametrised_weight_is_the_loaded_one(reparametrise):
    saved, model = floats().eval(), floats().eval()
    for each in (saved, model):
        reparametrise(each[0])
    model.load_state_dict(saved.state_dict())
    assert 0 < distance(pk.quantize_model(model)(X), saved(X)) < 0.02


def test_loading_keeps_the_buffers():
    layer, other = int8(), int8(activations="15bit")
    held = layer.int8_weight
    layer.load_state_dict(other.state_dict())
    assert torch.equal(held.dequantize(), other.int8_weight.dequantize())
    assert torch.equal(layer(X), other(X))


def test_a_graph_replays_the_loaded_weights(gpu):
    layer, other, unrotated = (int8(rotate=rotate).to(gpu) for rotate in (True, True, False))
    x, graph = X.to(gpu), torch.cuda.CUDAGraph()
    with torch.no_grad():
        before = layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        layer.load_state_dict({key: tensor.cpu() for key, tensor in other.state_dict().items()})
        with pytest.raises(RuntimeError, match="captured graph"):
            layer.load_state_dict(unrotated.state_dict())
        graph.replay()
        assert torch.equal(y, other(x))
        assert not torch.equal(y, before)


def test_loading_keeps_a_tie_unless_the_checkpoint_has_none():
    def tied():
        model = floats(2)
        model[1].weight = model[0].weight
        return pk.quantize_model(model)

    model = tied()
    for saved, is_tied in ((tied(), True), (pk.quantize_model(floats(2)), False)):
        model.load_state_dict(saved.state_dict())
        assert (model[0].weight_values is model[1].weight_values) == is_tied
        assert torch.equal(model(X), saved(X))


@pytest.mark.parametrize("assign", [True, False])
def test_a_model_made_on_meta(assign, device):
    saved = pk.quantize_model(floats().bfloat16(), rotate=False)
    with torch.device("meta"):
        model = pk.quantize_model(floats() if assign else floats().bfloat16())
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(saved.state_dict(), assign=assign)
    x = X.to(device, torch.bfloat16)
    assert torch.equal(model.to(device)(x), saved.to(device)(x))
    assert (model[0].weight.device, model[0].weight.dtype) == (device, torch.bfloat16)


def test_part_of_a_weight_is_never_loaded():
    layer, state = int8(), int8().state_dict()
    before = layer(X)
    del state["weight_format"]
    with pytest.raises(RuntimeError, match="lacks its weight_format"):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(X), before)
    assert "weight_values" in layer.load_state_dict({}, strict=False).missing_keys


@pytest.mark.parametrize("rotate", [True, False])
def test_functional_call(rotate):
    model, other = nn.Sequential(int8(activations="row")), nn.Sequential(int8(activations="row", rotate=rotate))
    before = model(X)
    for state in (other.state_dict(), (dict(other.named_parameters()), dict(other.named_buffers()))):
        assert torch.equal(torch.func.functional_call(model, state, X), other(X))
    assert torch.equal(model(X), before)


def test_copies_and_casts():
    model, file = pk.quantize_model(floats()), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    exported = torch.export.export(model, (X,)).module()
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), exported):
        assert torch.equal(other(X), model(X))
    before = model[0].int8_weight.dequantize()
    assert torch.equal(model.type(torch.float16)[0].int8_weight.dequantize(), before)


def test_a_plain_models_checkpoint_is_format_1_and_no_more():
    keys = {"0.weight_format", "0.weight_values", "0.weight_scales", "0.bias"}
    assert pk.quantize_model(floats()).state_dict().keys() == keys


def test_embeddings_and_skipped_layers_bring_no_warning():
    model = nn.ModuleDict({"words": nn.Embedding(999, 128), "conv": nn.Conv1d(128, 999, 1), "body": floats()})
    model["out"] = nn.Linear(128, 999, bias=False)
    model["out"].weight = model["words"].weight
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert int8_names(pk.quantize_model(model, skip=("lm_head", "conv"))) == {"body.0"}
