"""GPT-2 in fp16 with portakern's attention and softmax, beside stock fp16. Both are judged against fp32.

python examples/gpt2.py [--tokens 64] [--device cpu] [--model NAME_OR_FOLDER]
"""

from __future__ import annotations

import argparse
import copy
import inspect
import pdb
import sys
import time
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import portakern as pk


def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float | None = None, **_: Any) -> tuple[Any, None]:
    """Transformers hands over [B, H, T, D] and wants [B, T, H, D] back. The views cost nothing."""
    return pk.attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True, scale=scaling, mask=mask
    ), None


AttentionInterface.register("portakern_example", attend)


def load(name: str, device: str, tokens: int) -> tuple[Any, Any, torch.Tensor]:
    """The fp32 model, its tokenizer, and the start of some English that every Python has: argparse's and pdb's docs."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name).float().to(device).eval().requires_grad_(False)
    text = " ".join(" ".join(inspect.getdoc(module) or "" for module in (argparse, pdb)).split())
    return (
        model,
        tokenizer,
        tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids.to(device),
    )


def compare(model: Any, ids: torch.Tensor) -> tuple[float, float, torch.Tensor]:
    """The largest logit errors of stock fp16 and of ours, and our probabilities."""
    truth = model(ids).logits
    half = copy.deepcopy(model).half()
    stock = half(ids).logits
    half.set_attn_implementation("portakern_example")
    ours = half(ids).logits
    return (stock - truth).abs().max().item(), (ours - truth).abs().max().item(), pk.softmax(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=64, help="1 to 1024")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    if not 1 <= options.tokens <= 1024:
        parser.error(f"--tokens must be from 1 to 1024, got {options.tokens}")

    model, tokenizer, ids = load(options.model, options.device, options.tokens)
    start = time.perf_counter()
    stock_error, our_error, probabilities = compare(model, ids)
    print(f"{ids.shape[1]} tokens on {options.device}; the three models took {time.perf_counter() - start:.1f} s")
    print(f"largest logit error against fp32: stock fp16 {stock_error:.4f}, portakern fp16 {our_error:.4f}")
    print(f"after {tokenizer.decode(ids[0, -12:])!r}:")
    for probability, token in zip(*probabilities[0, -1].topk(5), strict=True):
        print(f"  {probability:6.1%}  {tokenizer.decode(token)!r}")
    if not our_error <= 2 * stock_error:
        sys.exit("portakern's error is more than twice stock fp16's")


if __name__ == "__main__":
    main()
