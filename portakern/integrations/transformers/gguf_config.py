"""A model's config from a GGUF file's metadata, which means what llama.cpp takes it to mean.

Transformers' table gives the sizes. A key that neither it nor this file applies is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from portakern.nn import gguf_weights
from portakern.nn.gguf_files import Contents, Stored

# For each of GGUF's architectures, its name in Transformers' table.
ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "gemma3")} | {"qwen3moe": "qwen3_moe"}
ROPE_FACTORS = "rope_freqs.weight"

_REQUIRED = (
    "context_length", "block_count", "embedding_length", "attention.head_count", "attention.layer_norm_rms_epsilon",
)  # fmt: skip
# Keys that we do not apply, and the values with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_gating_func": (1,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
    "rope.scaling.yarn_truncate": (True,),
}
# Converters write these, and they mean nothing for these architectures.
_IDLE = ("attention.layer_norm_epsilon", "rope.scaling.finetuned", "tensor_data_layout", "use_parallel_residual")
_WEIGHT_TRANSFORMS = ("prism.hadamard.",)  # prefixes of keys that say that the weights are stored in another basis
_LAYERS_IN_27B = {"gemma2": 46, "gemma3": 62}  # only that size scales its queries by hidden / heads, and no key says so
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def architecture_of(metadata: Mapping[str, Any]) -> str:
    architecture = metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture must be one of {', '.join(ARCHITECTURES)}, got {architecture!r}")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ValueError(f"its general.type must be 'model', got {kind!r}")
    return architecture


def config_of(file: Contents) -> Any:
    architecture, tensors = architecture_of(file.metadata), file.tensors
    prefix = f"{architecture}."
    # Each is taken out as it is applied.
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    missing = [prefix + key for key in _REQUIRED if key not in keys]
    if missing := missing + [name for name in ["token_embd.weight"] if name not in tensors]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if not 0 < keys["block_count"] <= len(tensors):
        raise ValueError(f"{prefix}block_count is {keys['block_count']}, but it has {len(tensors)} tensors")

    theta = keys.pop("rope.freq_base", 10_000.0)
    sizes = {key: keys.pop(key, None) for key in ("attention.value_length", "rope.dimension_count")}
    table = GGUF_CONFIG_MAPPING[ARCHITECTURES[architecture]]
    given = {name: _for_all_layers(prefix + key, keys.pop(key)) for key, name in table.items() if name and key in keys}
    heads = given["num_attention_heads"]
    head_dim = keys.pop("attention.key_length", given.get("head_dim", given["hidden_size"] // max(heads, 1)))
    for key, size in sizes.items():
        if size not in (None, head_dim):
            raise ValueError(f"{prefix}{key} must be the head size, {head_dim}, got {size}")

    config = {
        "model_type": ARCHITECTURES[architecture],
        "num_key_value_heads": heads,
        **given,
        "head_dim": head_dim,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    config["rope_parameters"] = _rope(keys, config) | {"rope_theta": theta}
    if ROPE_FACTORS in tensors:
        if architecture != "llama":
            raise ValueError(f"{ROPE_FACTORS} is not supported in a {architecture} model")
        config["rope_parameters"] = _with_factors(config["rope_parameters"], config, tensors[ROPE_FACTORS])
    if architecture.startswith("gemma"):
        config |= _gemma(architecture, keys, config)
    elif architecture == "qwen3moe" or (architecture == "llama" and keys.get("expert_count")):
        config |= _experts(architecture, keys, config, tensors)
    elif architecture == "llama":
        config |= {"attention_bias": _has_bias(tensors, ".attn_"), "mlp_bias": _has_bias(tensors, ".ffn_")}

    keys = {key: value for key, value in keys.items() if key not in _IDLE and value not in _NEUTRAL.get(key, ())}
    unapplied = [f"{prefix}{key} = {value}" for key, value in keys.items()]
    if unapplied := unapplied + [key for key in file.metadata if key.startswith(_WEIGHT_TRANSFORMS)]:
        raise ValueError(f"these keys may change the result, and are not supported: {', '.join(unapplied)}")
    return AutoConfig.for_model(**config)


def _for_all_layers(key: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(set(value)) != 1:
        raise ValueError(f"{key} must be the same in every layer, got {value}")
    return value[0]


def _has_bias(tensors: Mapping[str, Stored], part: str) -> bool:
    return any(part in name and name.endswith(".bias") for name in tensors)


def _rope(keys: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0)) or 1.0
    original = keys.pop("rope.scaling.original_context_length", 0) or config["max_position_embeddings"]
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"rope.scaling.type must be none, linear or yarn, got {kind!r}")
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": float(factor)}
    return scaling | {"original_max_position_embeddings": original} if kind == "yarn" else scaling


def _with_factors(rope: Mapping[str, Any], config: Mapping[str, Any], stored: Stored) -> dict[str, Any]:
    """Llama 3.1's scaling is stored as a divisor for each frequency."""
    if stored.shape != (pairs := config["head_dim"] // 2,):
        raise ValueError(f"{ROPE_FACTORS} must have shape [{pairs}], got {list(stored.shape)}")
    if rope["rope_type"] != "default":
        raise ValueError(f"{ROPE_FACTORS} together with {rope['rope_type']} RoPE scaling is not supported")
    factors = gguf_weights.decoded(stored.rows, stored.kind, torch.float32, "cpu").double()
    (low, high, original), largest = _LLAMA3_ROPE.values(), factors.max().item()
    turns = original / (2 * math.pi * rope["rope_theta"] ** (torch.arange(pairs, device="cpu").double() / pairs))
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(factors, 1 / ((1 - unscaled) / largest + unscaled), rtol=1e-5):
        return {**rope, "rope_type": "llama3", "factor": largest, **_LLAMA3_ROPE}
    # This takes any divisors, but reads the positions back from the device in every step.
    return {
        **rope, "rope_type": "longrope", "short_factor": factors.tolist(), "long_factor": factors.tolist(),
        "factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": config["max_position_embeddings"],
    }  # fmt: skip


def _gemma(architecture: str, keys: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    is_second, layers = architecture == "gemma2", config["num_hidden_layers"]
    window = config.get("sliding_window", 4096 if is_second else 0)
    pattern = keys.pop("attention.sliding_window_pattern", 2 if is_second else 6)
    slides = pattern if isinstance(pattern, list) else [not pattern or (layer + 1) % pattern for layer in range(layers)]
    is_27b, width = layers == _LAYERS_IN_27B[architecture], config["hidden_size"] // config["num_attention_heads"]
    shared = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "query_pre_attn_scalar": width if is_27b else config["head_dim"],
        "final_logit_softcapping": keys.pop("final_logit_softcapping", 30.0 if is_second else 0) or None,
    }
    if is_second:
        if keys.get("rope.freq_base_swa") == config["rope_parameters"]["rope_theta"]:
            del keys["rope.freq_base_swa"]
        return shared | {"attn_logit_softcapping": keys.pop("attn_logit_softcapping", 50.0) or None}
    local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", 10_000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return shared | {"model_type": "gemma3_text", "rope_parameters": ropes}


def _experts(
    architecture: str, keys: dict[str, Any], config: Mapping[str, Any], tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """llama.cpp makes the chosen experts' weights sum to one, as Mixtral always does."""
    if (down := tensors.get("blk.0.ffn_down_exps.weight")) is None:
        raise ValueError(
            "it lacks blk.0.ffn_down_exps.weight: a file with a tensor for each expert must be converted again"
        )
    keys.pop("expert_feed_forward_length", None)
    if not (used := keys.pop("expert_used_count", config.get("num_experts_per_tok"))):
        raise ValueError(f"it lacks {architecture}.expert_used_count")
    if architecture == "qwen3moe":
        return {"moe_intermediate_size": down.shape[-1], "norm_topk_prob": True}
    return {"model_type": "mixtral", "num_local_experts": keys.pop("expert_count"), "num_experts_per_tok": used}
