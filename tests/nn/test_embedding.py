"""pk.nn.Int8Embedding, against a float embedding with the dequantised table."""

import importlib

import pytest
import torch
from quantized import IDS, packed

import portakern as pk


@pytest.mark.parametrize("kind", ["Q4_0", "int8"])
def test_rows_are_those_of_the_table(kind, device):
    weight = pk.quantize(torch.randn(10, 64), rotate=True) if kind == "int8" else packed(kind, 10, 64)
    layer, table = pk.nn.Int8Embedding(weight).to(device), weight.dequantize()
    for ids in (IDS, IDS.T.int(), IDS[0, 0], IDS[:, :0]):
        torch.testing.assert_close(layer(ids.to(device)).cpu(), table[ids])


def test_compiled_whole(device):
    layer, ids = pk.nn.Int8Embedding(packed("Q4_0", 10, 64)).to(device), IDS.to(device)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(ids), layer(ids))


def test_bad_input_is_refused():
    layer = pk.nn.Int8Embedding(packed("Q4_0", 10, 64))
    for wrong in (-1, 10):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            layer(torch.tensor([wrong]))
    with pytest.raises(TypeError, match="input_ids"):
        layer(IDS.float())
    with pytest.raises(TypeError, match="only look rows up"):
        pk.nn.Int8Embedding.replacing(torch.nn.Embedding(10, 64, max_norm=1), layer.int8_weight)
    with pytest.raises(ValueError, match=r"shape \[11, 64\]"):
        pk.nn.Int8Embedding.replacing(torch.nn.Embedding(11, 64), layer.int8_weight)


@pytest.mark.parametrize(("model", "name"), [("gemma3", "Gemma3Text"), ("bart", "Bart")])
def test_a_scale_is_rounded_as_the_model_rounds_it(model, name):
    pytest.importorskip("transformers")
    kind = getattr(
        importlib.import_module(f"transformers.models.{model}.modeling_{model}"), f"{name}ScaledWordEmbedding"
    )
    weight, floats = packed("Q4_0", 10, 64), kind(10, 64, 0, embed_scale=1152**0.5)
    floats.weight.data = weight.dequantize()
    layer = pk.nn.Int8Embedding.replacing(floats, weight)
    for dtype in (torch.float32, torch.bfloat16):
        truth = floats.to(dtype)(IDS)
        assert torch.equal(layer.to(dtype)(IDS), truth)
        assert torch.equal(layer.to_embedding()(IDS), truth)
