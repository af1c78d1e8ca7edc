"""A real model: the example, and all four ops on that model's tensors.

For a machine that cannot download it, `python tests/examples/test_gpt2.py FILE` saves the tensors elsewhere,
and PORTAKERN_GPT2_TENSORS names that file.
"""

import functools
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

import portakern as pk
from portakern.suite import softmax as softmax_cases
from portakern.suite.case import Trial

LAYERS = [0, 5, 11]

pytestmark = pytest.mark.slow  # it downloads the model


@functools.cache
def example():
    pytest.importorskip("transformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))


def load(device, tokens):
    try:
        model, _, ids = example()["load"]("openai-community/gpt2", device, tokens)
    except OSError as error:
        pytest.skip(f"GPT-2 could not be downloaded: {error}")
    return model, ids


def quantised(rows):
    scale = rows.abs().amax(-1) / 127
    return (rows / scale[..., None]).round().to(torch.int8), scale


def capture(tokens):
    model, ids = load("cpu", tokens)
    seen = {}

    def keep_qkv(layer, module, inputs, output):
        seen[f"qkv{layer}"] = [output.half().unflatten(-1, (3, 12, 64))]

    def keep_mlp(layer, module, inputs, output):
        (a, scale_a), (b, scale_b) = quantised(inputs[0]), quantised(module.weight.T)
        seen[f"mlp{layer}"] = [a, b, scale_a, scale_b, module.bias.clone()]

    for layer in LAYERS:
        model.transformer.h[layer].attn.c_attn.register_forward_hook(functools.partial(keep_qkv, layer))
        model.transformer.h[layer].mlp.c_proj.register_forward_hook(functools.partial(keep_mlp, layer))
    seen["logits"] = [model(ids).logits[0, -32:].clone()]
    return seen


@pytest.fixture(scope="module")
def captured():
    saved = os.environ.get("PORTAKERN_GPT2_TENSORS")
    return torch.load(saved) if saved else capture(128)


@pytest.fixture
def tensors(captured, device):
    return {name: [value.to(device) for value in values] for name, values in captured.items()}


@pytest.fixture
def trial(device):
    trial = Trial(device, 0)
    yield trial
    print(f"used {trial.worst:.0%} of the allowed error")


def test_logits_are_as_close_as_stock_fp16(device, monkeypatch):
    calls, attention = [], pk.attention
    monkeypatch.setattr(pk, "attention", lambda *args, **options: calls.append(1) or attention(*args, **options))
    stock_error, our_error, _ = example()["compare"](*load(device, 64))
    assert len(calls) == 12
    assert our_error <= 2 * stock_error


@pytest.mark.parametrize("layer", LAYERS)
def test_attention(tensors, trial, layer):
    trial.compare(pk.attention, *tensors[f"qkv{layer}"][0].unbind(2), causal=True, return_lse=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_softmax(tensors, trial, dtype):
    softmax_cases.compare(trial, tensors["logits"][0].to(dtype))


@pytest.mark.parametrize("layer", LAYERS)
def test_int8_matmul(tensors, trial, layer):
    a, b, *scales_and_bias = tensors[f"mlp{layer}"]
    assert torch.equal(pk.int8_matmul(a, b), pk.reference.int8_matmul(a, b))
    trial.compare(pk.int8_matmul, a, b, *scales_and_bias, out_dtype=torch.float16)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
@pytest.mark.parametrize("layer", LAYERS)
def test_chunked_inverse(tensors, trial, layer, size):
    keys = torch.nn.functional.normalize(tensors[f"qkv{layer}"][0][:, :, 1].float(), dim=-1).unflatten(1, (-1, size))
    similarities = torch.einsum("bnihd,bnjhd->bnihj", keys, keys).flatten(1, 2)
    trial.compare(pk.chunked_inverse, similarities, layout="bsnd", factor=4)


if __name__ == "__main__":
    torch.save(capture(1024), sys.argv[1])
