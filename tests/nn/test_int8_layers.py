"""int8 layers in models and checkpoints."""

import copy

import pytest
import torch
from torch import nn

import portakern as pk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()


def mlp():
    return nn.Sequential(nn.Linear(200, 74), nn.ReLU(), nn.Linear(74, 74, bias=False))


@pytest.mark.parametrize("options", [{}, {"rotate": False, "weight_block": 32}])
def test_size_and_casts(options):
    layer = pk.nn.Int8Linear.from_linear(nn.Linear(576, 64), **options)
    scales = layer.int8_weight.scales.clone()
    assert layer.int8_weight.nbytes <= 0.57 * 2 * 576 * 64
    assert torch.equal(layer.half().bfloat16().int8_weight.scales, scales)
    assert layer(torch.ones(576).bfloat16()).dtype == layer.weight.dtype == torch.bfloat16
    assert layer.to("meta").int8_weight.scales.is_meta


def test_a_checkpoint_goes_through_safetensors_to_another_vendor(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    with pk.config(emulate="sm_90a"):
        saved = pk.quantize_model(mlp(), rotate=False, overrides={"2": "15bit", "*": "row"})
    files.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    with pk.config(emulate="gfx942"):
        loaded = pk.quantize_model(mlp())
    loaded.load_state_dict(files.load_file(tmp_path / "model.safetensors"))
    assert [(layer.activations, layer.rotated) for layer in loaded[::2]] == [("row", False), ("15bit", False)]
    assert torch.equal(loaded(x := torch.randn(3, 200)), saved(x))


def test_format_1_opens():
    layer = pk.nn.Int8Linear.from_linear(nn.Linear(33, 1, bias=False))
    stored = {
        "weight_format": torch.tensor([1, 33, 32, 0, 2, 128], dtype=torch.int32),
        "weight_values": (torch.arange(48) < 33).to(torch.int8)[None],
        "weight_scales": torch.tensor([[0.5, 4.0]]),
    }
    layer.load_state_dict(stored)
    assert layer(torch.ones(33)).item() == pytest.approx(20)
    assert layer.activations == "15bit"
    torch.testing.assert_close(dict(layer.state_dict()), stored, atol=0, rtol=0)


def test_only_float_activations_need_format_2():
    layer, other = (pk.nn.Int8Linear.from_linear(nn.Linear(33, 2), activations=mode) for mode in ("float", "row"))
    assert layer.state_dict()["weight_format"].tolist() == [2, 33, 0, 1, 3, 128]
    assert other.state_dict()["weight_format"].tolist() == [1, 33, 0, 1, 0, 128]
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x := torch.randn(33)), layer(x))


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("weight_format", lambda x: x + 2, "reads int8 formats up to 2, got 3"),
        ("weight_scales", torch.Tensor.half, "weight.scales must have dtype torch.float32"),
        ("weight_values", lambda x: x[:, :16], "weight.values must have shape"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(key, damage, message):
    layer, other = (pk.nn.Int8Linear.from_linear(nn.Linear(200, 8, bias=False)) for _ in range(2))
    before, stored = layer.int8_weight.dequantize(), other.state_dict()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**stored, key: damage(stored[key])})
    assert torch.equal(layer.int8_weight.dequantize(), before)


def test_tied_weights_stay_tied_and_skips_apply():
    model = nn.ModuleDict({name: nn.Linear(200, 8) for name in ("a", "b", "lm_head")})
    model["b"].weight = model["lm_head"].weight = model["a"].weight
    pk.quantize_model(model)
    assert model["a"].weight_values is model["b"].weight_values
    assert type(model["lm_head"]) is nn.Linear
    with pytest.warns(UserWarning, match="converted no layer"):
        pk.quantize_model(mlp(), skip=["*"])


def test_tied_weights_stay_tied_on_another_device(device):
    model = nn.ModuleDict({name: nn.Linear(200, 8) for name in ("a", "b", "own")})
    model["b"].weight = model["a"].weight
    pk.quantize_model(model)
    for place in (device, "cpu", "meta"):
        a, b, own = (layer.int8_weight for layer in model.to(place).values())
        assert a.device.type == torch.device(place).type
        assert a.values is b.values is not own.values
        assert a.scales.untyped_storage() is b.scales.untyped_storage() is not own.scales.untyped_storage()


def test_a_failure_leaves_the_model_whole():
    model = mlp()
    model[2].double()
    with pytest.raises(TypeError, match="2: w must have dtype"):
        pk.quantize_model(model)
    assert type(model[0]) is nn.Linear


@torch.no_grad()
def test_models_that_read_their_layers_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    x, ids = torch.randn(2, 5, 32), torch.randint(9, (2, 5))
    for model, run in (
        (nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), lambda model: model(x)),
        (transformers.T5Model(config), lambda model: model(ids, decoder_input_ids=ids)[0]),
    ):
        assert 0 < distance(run(pk.quantize_model(copy.deepcopy(model.eval()))), run(model)) < 0.05


def test_compiled_with_gradients(device):
    model, x = pk.quantize_model(mlp()).to(device), torch.randn(2, 3, 200, device=device, requires_grad=True)
    torch.compiler.reset()
    runs = [run(x) for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))]
    gradients = [torch.autograd.grad(y.sum(), (x, model[0].bias)) for y in runs]
    torch.testing.assert_close((runs[0], gradients[0]), (runs[1], gradients[1]), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: pk.quantize(w, block=64), ValueError, "block must be 32 or 128, or None"),
        (lambda w: pk.int8_linear(w, w), TypeError, "weight must be a pk.Int8Weight"),
        (lambda w: pk.int8_linear(w.T, pk.quantize(w)), ValueError, "the weight's K=200"),
        (lambda w: pk.int8_linear(w, pk.quantize(w), activations="int4"), ValueError, "activations must be"),
        (lambda w: pk.int8_linear(w, pk.quantize(w), w[0]), ValueError, r"bias must have shape \[4\]"),
    ],
)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 200))
