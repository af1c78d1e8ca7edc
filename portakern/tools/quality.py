"""How far each int8 mode, or running a GGUF file packed, moves a language model's predictions."""

from __future__ import annotations

import copy
import inspect
import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portakern import nn
from portakern.nn.conversion import quantize_model
from portakern.nn.layer import QuantizedLayer

# activations, rotated, block
MODES = {
    "default": (None, True, 128),
    "row": ("row", False, 128),
    "block128": ("block", False, 128),
    "block32": ("block", False, 32),
    "15bit": ("15bit", False, 128),
    "float": ("float", True, 128),
}
# For a GGUF file: how many tokens a call has, which decides what the default rounds, and the activations.
GGUF_MODES = {"default": (None, None), "decode": (1, None), "float": (None, "float")}
_FIRST_READ = 4096  # characters


@dataclass(frozen=True)
class Quality:
    mode: str
    perplexity: float
    unquantised_perplexity: float
    kl_divergence: float  # in nats for each token, from the unquantised model's distribution
    top_token_agreement: float


def read_tokens(path: Path, tokenize: Callable[[str], list[int]], count: int) -> list[int]:
    """The file's first tokens. It reads twice as much each time, until more text no longer changes them."""
    tokens: list[int] = []
    for text in _beginnings(path):
        earlier, tokens = tokens, tokenize(text)
        if len(earlier) > count and earlier[:count] == tokens[:count]:
            break
    return tokens[:count]


def _beginnings(path: Path) -> Iterator[str]:
    """Of text in UTF-8, 16 or 32, with a byte order mark or not, and with any line ends."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4))
        decoder, text = io.TextIOWrapper(file, encoding), ""
        try:
            while more := decoder.read(len(text) or _FIRST_READ):
                text += more
                # A NUL at the start of UTF-8 looks like UTF-16 with no mark, and gives text with no spaces.
                if "\0" in more or (encoding.endswith(("-le", "-be")) and " " not in text and "\n" not in text):
                    raise ValueError(f"{path} is not plain text: it holds a NUL")
                yield text
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not plain text in {error.encoding}: unpack it, or save it as UTF-8") from None


def windows_of(tokens: torch.Tensor, size: int, context: int = 0, first: int | None = None) -> list[torch.Tensor]:
    """Those with a token to predict after the `context`. As in llama-perplexity, `first` replaces each one's first."""
    windows = [part[None].clone() for part in tokens.split(size) if len(part) > context + 1]
    for window in windows if first is not None else ():
        window[0, 0] = first
    return windows


def measure(model: Any, windows: list[torch.Tensor], modes: Iterable[str], context: int = 0) -> Iterator[Quality]:
    """For a Transformers causal model, which is left as it is. A window's first `context` predictions do not count."""
    for mode in modes:
        activations, rotate, block = MODES[mode]
        quantised = quantize_model(copy.deepcopy(model), activations=activations, rotate=rotate)
        for layer in quantised.modules():
            if isinstance(layer, nn.Int8Linear):
                layer.block = block
        yield _compare(mode, model, quantised, windows, context)


def measure_packed(
    dequantised: Any, packed: Any, windows: list[torch.Tensor], modes: Iterable[str], context: int = 0
) -> Iterator[Quality]:
    """As `measure`, for a model from `load_gguf`."""
    layers = {layer: layer.activations for layer in packed.modules() if isinstance(layer, QuantizedLayer)}
    for mode in modes:
        step, activations = GGUF_MODES[mode]
        for layer, own in layers.items():
            layer.activations = activations or own
        quality = _compare(mode, dequantised, packed, windows, context, step)
        for layer, own in layers.items():
            layer.activations = own
        yield quality


@torch.no_grad()
def _compare(
    mode: str, model: Any, quantised: Any, windows: list[torch.Tensor], context: int, step: int | None = None
) -> Quality:
    figures = torch.cat([_by_token(model, quantised, ids, step)[:, context:] for ids in windows], 1)
    loss, exact_loss, divergence, agreement = figures.mean(1)
    return Quality(mode, loss.exp().item(), exact_loss.exp().item(), divergence.item(), agreement.item())


def _by_token(model: Any, quantised: Any, ids: torch.Tensor, step: int | None) -> torch.Tensor:
    logits = model(ids).logits, _in_steps(quantised, ids, step) if step else quantised(ids).logits
    exact, ours = (each[0, :-1].double().log_softmax(-1) for each in logits)
    losses = (-log_chances.gather(1, ids[0, 1:, None])[:, 0] for log_chances in (ours, exact))
    return torch.stack([*losses, (exact.exp() * (exact - ours)).sum(-1), ours.argmax(-1) == exact.argmax(-1)])


def _in_steps(model: Any, ids: torch.Tensor, step: int) -> torch.Tensor:
    from transformers import DynamicCache

    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by release
    cache = {name: DynamicCache(config=model.config)}
    return torch.cat([model(part, **cache).logits for part in ids.split(step, 1)], 1)
