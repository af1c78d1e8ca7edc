"""Writes a Llama model of random blocks as a GGUF file, with the types that llama.cpp's Q4_K_M gives its tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy
import torch

from portakern.tools.bench.packed import random_blocks


def _matrices(sizes: Mapping[str, int]) -> Iterator[tuple[str, str, int, int]]:
    width, inner, layers = sizes["hidden_size"], sizes["intermediate_size"], sizes["num_hidden_layers"]
    shared = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    yield "token_embd", "Q4_K", sizes["vocab_size"], width
    yield "output", "Q6_K", sizes["vocab_size"], width
    shapes = {
        "attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width), "attn_output": (width, width),
        "ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner),
    }  # fmt: skip
    for layer in range(layers):
        is_fine = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name, shape in shapes.items():
            yield f"blk.{layer}.{name}", "Q6_K" if is_fine and name in ("attn_v", "ffn_down") else "Q4_K", *shape


def write(path: Path, sizes: Mapping[str, int], device: torch.device) -> None:
    """`sizes` are a LlamaConfig's, and its other fields have their defaults. Matrices of one kind are equal."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(sizes["max_position_embeddings"])
    writer.add_block_count(sizes["num_hidden_layers"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count(sizes["num_attention_heads"])
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-6)

    blocks = functools.cache(lambda *given: random_blocks(*given, device=device).cpu().numpy())
    for name, kind, *shape in _matrices(sizes):
        writer.add_tensor(f"{name}.weight", blocks(kind, *shape), raw_dtype=gguf.GGMLQuantizationType[kind])
    norms = (f"blk.{layer}.{part}" for layer in range(sizes["num_hidden_layers"]) for part in ("attn", "ffn"))
    for name in ("output", *norms):
        writer.add_tensor(f"{name}_norm.weight", numpy.ones(sizes["hidden_size"], numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
