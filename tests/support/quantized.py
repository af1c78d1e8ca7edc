"""What the tests of quantised models share."""

import pytest
import torch

import portakern as pk
from portakern.weights import packing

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


def mixture(kind="qwen3_moe", **settings):
    """Four experts, of which a token takes two."""
    own = {
        "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
        "deepseek_v3": {
            "n_routed_experts": 4, "moe_intermediate_size": 64, "first_k_dense_replace": 0, "n_group": 1,
            "topk_group": 1, "kv_lora_rank": 64, "q_lora_rank": 64,
        },
    }  # fmt: skip
    model = tiny(kind, num_experts_per_tok=2, **{**own.get(kind, {"num_local_experts": 4}), **settings})
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):  # they start as zeros
            torch.nn.init.normal_(weight, std=0.3)
    return model


def packed(kind, *shape):
    """Random blocks of Q4_0 or Q8_0."""
    block, K = packing.TYPES[kind], shape[-1]
    values = torch.randint(256, (*shape[:-1], K * block.bits // 8), dtype=torch.uint8)
    scales = (0.5 + torch.rand(*shape[:-1], K // block.elements)) * 0.2 / block.halves[0]
    return pk.PackedWeight(values, scales.half().view(torch.uint8), K, kind)


def pack(model):
    """Gives a model random packed weights, as a GGUF file would. Experts' gate and up differ in type."""
    from portakern.integrations.transformers.quantizer import mark_quantized

    torch.manual_seed(1)
    weights = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            kind = pk.nn.Int8Linear if isinstance(module, torch.nn.Linear) else pk.nn.Int8Embedding
            weight = weights.setdefault(module.weight, packed("Q4_0", *module.weight.shape))
            options = {"activations": "float"} if kind is pk.nn.Int8Linear else {}
            model.set_submodule(name, kind.replacing(module, weight, **options))
        elif name.endswith(".experts"):
            gate, up, down = (packed(kind, 4, 64, 64) for kind in ("Q4_0", "Q8_0", "Q4_0"))
            pk.nn.set_expert_weights(module, gate=gate, up=up, down=down, activations="float")
    mark_quantized(model)
    return model


def reloaded(model, folder, **options):
    model.save_pretrained(folder, max_shard_size="20KB")
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return loaded


@torch.no_grad()
def logits(model, **inputs):
    return model(input_ids=IDS.to(model.device), **inputs)[0]
