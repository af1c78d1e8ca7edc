"""Tiny GGUF models with random weights, laid out as llama.cpp's converter does."""

import zlib

import numpy
import pytest

gguf = pytest.importorskip("gguf")

WIDTH, HEADS, KV_HEADS, HEAD_SIZE, INNER, EXPERTS, WORDS = 64, 4, 2, 32, 96, 4, 96
# A tokeniser with a token for each letter.
_TOKENS = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 33 + WORDS - 5))]
LETTERS = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": _TOKENS}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _shapes(architecture, keys, tied, biases):
    size = keys.get("attention.key_length", WIDTH // HEADS)
    experts = (EXPERTS,) if keys.get("expert_count") else ()
    ending = "_exps" if experts else ""
    layer = {"attn_q": (HEADS * size, WIDTH), "attn_output": (WIDTH, HEADS * size)}
    layer |= dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * size, WIDTH))
    layer |= dict.fromkeys((f"ffn_gate{ending}", f"ffn_up{ending}"), (*experts, INNER, WIDTH))
    layer |= {f"ffn_down{ending}": (*experts, WIDTH, INNER), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    if experts:
        layer["ffn_gate_inp"] = (EXPERTS, WIDTH)
    if architecture.startswith("gemma"):
        layer |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,))
    named = {f"{name}.weight": shape for name, shape in layer.items()}
    named |= {f"{name}.bias": layer[name][:1] for name in biases}
    shapes = {f"blk.{number}.{name}": shape for number in range(keys["block_count"]) for name, shape in named.items()}
    shapes |= {"token_embd.weight": (WORDS, WIDTH), "output_norm.weight": (WIDTH,)}
    return shapes if tied else shapes | {"output.weight": (WORDS, WIDTH)}


def write(
    path, architecture="llama", keys=None, *, kinds=None, tied=True, biases=(), tensors=None, metadata=None, **options
):
    """Returns the path. Matrices hold values that Q8_0 can, so that a Q8_0 file and an F32 one are the same model.

    Args:
        keys: the architecture's own, less its name. Here and in `tensors`, None leaves one out.
        kinds: {part of a matrix's name: type}. The first match wins, and the default is Q8_0.
    """
    keys = {
        "context_length": 16384, "block_count": 2, "embedding_length": WIDTH, "feed_forward_length": INNER,
        "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.layer_norm_rms_epsilon": 1e-2,
        "attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE, "vocab_size": WORDS, **(keys or {}),
    }  # fmt: skip
    keys = {key: value for key, value in keys.items() if value is not None}
    writer, types = gguf.GGUFWriter(path, architecture, **options), gguf.GGMLQuantizationType
    own = {f"{architecture}.{key}": value for key, value in keys.items()}
    for key, value in (own | {"tokenizer.ggml.model": "none"} | (metadata or {})).items():
        is_count = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))

    for name, shape in _shapes(architecture, keys, tied, biases).items():
        if name in (tensors or {}):
            continue
        values = numpy.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, shape).astype(numpy.float32)
        if len(shape) == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, values + ("norm" in name))
            continue
        values = gguf.dequantize(gguf.quantize(values, types.Q8_0), types.Q8_0)
        kind = types[next((kind for part, kind in (kinds or {}).items() if part in name), "Q8_0")]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    for name, given in (tensors or {}).items():
        if given is not None:
            values, kind = given if isinstance(given, tuple) else (given, None)
            writer.add_tensor(name, values, raw_dtype=kind and types[kind])
    finish(writer)
    return path
