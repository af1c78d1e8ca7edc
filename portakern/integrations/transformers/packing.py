"""Finds the sequences of a packed batch. Offsets count through the batch's rows laid end to end.

Most models show their positions both to Transformers' mask functions and to the attention function. Some show them to
only one, so both look.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing


def look_despite_caches(name: str) -> None:
    """Transformers looks for sequences only without a cache, which models make by default. It offers no hook."""
    preprocess = masking_utils._preprocess_mask_arguments

    @functools.wraps(preprocess)
    def looking(
        config: Any, embeds: Any, attention_mask: Any, cache: Any, positions: Any, *rest: Any, **options: Any
    ) -> Any:
        found = preprocess(config, embeds, attention_mask, cache, positions, *rest, **options)
        if embeds.shape[1] == 1 or config._attn_implementation != name or cache is None or attention_mask is not None:
            return found
        is_finished, _, _, queries, keys, *_ = found
        if is_finished or queries != keys or not are_token_positions(positions, embeds):
            return found
        return (*found[:2], numbers_in(positions, len(embeds)), *found[3:])

    masking_utils._preprocess_mask_arguments = looking


def are_token_positions(positions: Any, x: torch.Tensor) -> bool:
    """For x of [B, T, ...]. Positions with more axes are places in an image, and restart within a sequence."""
    is_table = isinstance(positions, torch.Tensor) and positions.dim() == 2
    return is_table and positions.shape[1] == x.shape[1] and positions.shape[0] in (1, x.shape[0])


def numbers_in(positions: torch.Tensor, batch: int) -> torch.Tensor | None:
    """[B, T]: which sequence of its row each token is in. None if each row is known to hold one.

    As for flash_attention_2, a sequence starts wherever the position is back at its least.
    """
    if not torch.compiler.is_compiling() and positions.untyped_storage().device.type == "meta":  # or a fake tensor
        return None
    restarts = (positions == positions.amin(1, keepdim=True))[:, 1:]
    if not is_tracing(restarts) and not restarts.any():
        return None
    return torch.nn.functional.pad(restarts.cumsum(1), (1, 0)).expand(batch, -1)


def offsets_of(continues: torch.Tensor) -> torch.Tensor:
    """From [B, T - 1]: whether each token is in the sequence of the one before. Counting waits for the device."""
    starts = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    torch._check(offsets.shape[0] >= 2)  # for torch.compile, which cannot know
    return offsets


def offsets_in(function: Callable[..., Any], batch: int, tokens: int, device: Any) -> torch.Tensor:
    """Of a mask function: a sequence starts at each token that does not see the one before it."""
    rows, later = torch.arange(batch, device=device)[:, None], torch.arange(1, tokens, device=device)[None]
    return offsets_of(function(rows, rows.new_zeros(1, 1), later, later - 1).expand(batch, -1))


def is_captured(device: Any) -> bool:
    """Whether a graph is being captured, so that nothing may wait for the device."""
    is_on_gpu = not torch.compiler.is_compiling() and torch.device(device).type == "cuda"
    return is_on_gpu and torch.cuda.is_current_stream_capturing()


def sequence_numbers(offsets: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """[B, T], for x of [B, T, ...]."""
    tokens = torch.arange(x.shape[0] * x.shape[1], dtype=offsets.dtype, device=x.device)
    return torch.searchsorted(offsets, tokens, right=True).view(x.shape[:2])
