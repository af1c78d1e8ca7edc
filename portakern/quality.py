"""How far each int8 mode moves a language model's predictions."""

from __future__ import annotations

import codecs
import copy
from collections.abc import Iterable, Iterator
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
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Quality:
    mode: str
    perplexity: float
    unquantised_perplexity: float
    kl_divergence: float  # in nats for each token, from the unquantised model's distribution
    top_token_agreement: float


def read_text(path: Path) -> str:
    """The same string however an editor saved it: UTF-8, 16 or 32, with a byte order mark or not, and any line ends."""
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:  # UTF-16 with no mark: spaces and line ends have a zero byte
        encoding = "utf-16-be" if data[0::2].count(0) > data[1::2].count(0) else "utf-16-le"
    try:
        return data.decode(encoding or "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {error.encoding} text at byte {error.start}: save it as UTF-8") from None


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
