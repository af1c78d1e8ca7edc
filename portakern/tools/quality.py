"""How far each int8 mode moves a language model's predictions."""

from __future__ import annotations

import copy
import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portakern import nn
from portakern.nn.conversion import quantize_model

# activations, rotated, block
MODES = {
    "default": (None, True, 128),
    "row": ("row", False, 128),
    "block128": ("block", False, 128),
    "block32": ("block", False, 32),
    "15bit": ("15bit", False, 128),
    "float": ("float", True, 128),
}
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


@torch.no_grad()
def measure(model: Any, tokens: torch.Tensor, modes: Iterable[str], window: int = 1024) -> Iterator[Quality]:
    """For a Transformers causal model, which is left as it is. The tokens are cut into windows."""
    windows = [part[None] for part in tokens.split(window) if len(part) > 1]
    for mode in modes:
        activations, rotate, block = MODES[mode]
        quantised = quantize_model(copy.deepcopy(model), activations=activations, rotate=rotate)
        for layer in quantised.modules():
            if isinstance(layer, nn.Int8Linear):
                layer.block = block
        loss, exact_loss, divergence, agreement = torch.cat(
            [_by_token(model, quantised, ids) for ids in windows], 1
        ).mean(1)
        yield Quality(mode, loss.exp().item(), exact_loss.exp().item(), divergence.item(), agreement.item())


def _by_token(model: Any, quantised: Any, ids: torch.Tensor) -> torch.Tensor:
    exact, ours = (which(ids).logits[0, :-1].double().log_softmax(-1) for which in (model, quantised))
    losses = (-log_chances.gather(1, ids[0, 1:, None])[:, 0] for log_chances in (ours, exact))
    return torch.stack([*losses, (exact.exp() * (exact - ours)).sum(-1), ours.argmax(-1) == exact.argmax(-1)])
