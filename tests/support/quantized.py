"""What the tests of quantised models share."""

import pytest
import torch

import portakern as pk

IDS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])


def distance(ours, truth):
    return ((ours.double() - truth.double()).norm() / truth.double().norm()).item()


def int8_names(model):
    return {name for name, part in model.named_modules(remove_duplicate=False) if isinstance(part, pk.nn.Int8Linear)}


def tiny(kind="llama", auto="AutoModelForCausalLM", dtype=torch.float32, **settings):
    transformers = pytest.importorskip("transformers")
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {kind}")
    sizes = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **tokens, "initializer_range": 0.1, **settings})
    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model, **inputs):
    return model(input_ids=IDS.to(model.device), **inputs)[0]
