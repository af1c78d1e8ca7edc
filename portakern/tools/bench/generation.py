"""Transformers' `generate` on Llama 3 8B with random weights, beside the same model with SDPA."""

from __future__ import annotations

import copy
import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from portakern.integrations import transformers as adapter
from portakern.nn import Int8Embedding, Int8Linear
from portakern.nn.conversion import quantize_model
from portakern.suite.accuracy import error_share
from portakern.tools.bench import gguf_file
from portakern.tools.bench.measure import Call, Contest, Row
from portakern.tools.bench.models import with_twins

LLAMA_3_8B = {
    "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
}  # fmt: skip
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans each length


class Generated(NamedTuple):
    last_logits: torch.Tensor
    microseconds: float  # for each token after the first


class _Script:
    """A logits processor that makes every model say the same, and times it from its first token on."""

    def __init__(self, ids: torch.Tensor) -> None:
        self._ids, self.start = ids, 0.0

    def __call__(self, so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if not self.start:
            logits.sum().item()
            self.start = time.perf_counter()
        self.logits = logits
        return logits.scatter(1, self._ids[:, so_far.shape[1], None], torch.inf)


def generate(model: Any, ids: torch.Tensor, prompt: int, **options: Any) -> Generated:
    script, tokens = _Script(ids), ids.shape[1] - prompt
    model.generate(
        ids[:, :prompt], attention_mask=torch.ones_like(ids[:, :prompt]), max_new_tokens=tokens, do_sample=False,
        logits_processor=[script], pad_token_id=0, eos_token_id=0, **options,
    )[0, -1].item()  # fmt: skip
    return Generated(script.logits.to(model.dtype), (time.perf_counter() - script.start) / (tokens - 1) * 1e6)


def llama(device: torch.device, sizes: dict[str, int]) -> Any:
    import transformers

    with device:
        config = transformers.LlamaConfig(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def converted(stock: Any, int8: bool) -> Any:
    """It shares the weights that it does not quantise."""
    adapter.register()
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    ours.set_attn_implementation(adapter.NAME)
    return quantize_model(ours) if int8 else ours


def from_file(stock: Any, sizes: dict[str, int]) -> Any:
    """A Q4_K_M model of those sizes, whose weights the stock one is given too."""
    with tempfile.TemporaryDirectory() as folder:
        gguf_file.write(path := Path(folder, "model.gguf"), sizes, stock.device)
        ours, _ = adapter.load_gguf(path, device=stock.device, dtype=stock.dtype, tokenizer=False)
    for name, part in ours.named_modules():
        if isinstance(part, (Int8Linear, Int8Embedding)):
            stock.get_submodule(name).weight.data.copy_(part.int8_weight.dequantize())
    return ours


def contest(
    device: torch.device, weights: str, sizes: dict[str, int] = LLAMA_3_8B, prompt: int = 512, tokens: int = 64,
    **options: Any,
) -> Contest:  # fmt: skip
    """Judged by the last token's logits. Rounding to int8 is part of the baseline, by `pk.reference`."""
    gc.collect()  # a compiled model refers to itself, so the last row's would still fill the GPU
    stock, ids = llama(device, sizes), torch.randint(1, sizes["vocab_size"], (1, prompt + tokens), device=device)
    ours = from_file(stock, sizes) if weights == "Q4_K_M" else converted(stock, weights == "int8")

    @torch.no_grad()
    def last_logits(model: Any) -> torch.Tensor:
        model.set_attn_implementation("sdpa")
        return model(ids[:, :-1], logits_to_keep=1).logits[:, 0]

    truth, baseline = last_logits(copy.deepcopy(stock).float()), last_logits(with_twins(ours))

    def generating(model: Any) -> Call:
        return sdpa_kernel(WITHOUT_CUDNN)(functools.partial(generate, model, ids, prompt, **options))

    def timer(call: Call, _: torch.device) -> float:
        return call().microseconds

    return Contest(
        generating(ours), {"SDPA": generating(stock)}, lambda result: error_share(result.last_logits, truth, baseline),
        timer=timer, rounds=5, unit="tokens",
    )  # fmt: skip


_CACHES: list[dict[str, Any]] = [{}, {"cache_implementation": "static"}]  # Transformers compiles for a static one
ROWS = [
    Row(
        "Llama 3 8B generation",
        f"{'compiled' if options else 'eager'}, {weights} weights",
        functools.partial(contest, weights=weights, **options),
    )
    for options in _CACHES
    for weights in ("bf16", "int8", "Q4_K_M")
]
