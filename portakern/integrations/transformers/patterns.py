"""Tells which pattern one of Transformers' mask functions describes.

They are nested closures, which torch.compile cannot look inside. So a function is known by the tensor operations that
it applies to its indices, with their constants. One that is not known exactly is never guessed at.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import masking_utils


class Pattern(NamedTuple):
    causal: bool
    window: tuple[int, int] | None = None
    packed: bool = False
    chunk: int = 0
    table: torch.Tensor | None = None  # with a chunk, each row's left padding; otherwise each token's block
    window_cuts_blocks: bool = False


def recognise(function: Callable[..., Any], local_size: int | None, keys_end: int, device: Any) -> Pattern | None:
    """`local_size` is the size of a window or a chunk, and `keys_end` the position after the last key."""
    if function is masking_utils.causal_mask_function:
        return Pattern(True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern(False)

    steps = _steps(function, torch.zeros(1, dtype=torch.long, device=device))
    index = torch.zeros(1, dtype=torch.long, device="cpu")
    for pattern, known in _plain_patterns(local_size):
        if steps == _steps(known, index):
            return pattern
        if steps == _steps(_packed(known, index[None]), index):
            return Pattern(pattern.causal, pattern.window, packed=True)
    if local_size is not None and steps == _steps(masking_utils.chunked_causal_mask_function(local_size, index), index):
        return (
            Pattern(True) if keys_end <= local_size else Pattern(True, chunk=local_size, table=_table(function, device))
        )
    return None


def recognise_blocks(function: Callable[..., Any], window: Any, device: Any) -> Pattern | None:
    """A causal pattern in which the tokens of a block, such as an image, also see each other."""
    if not hasattr(masking_utils, "blockwise_overlay"):
        return None
    index = torch.zeros(1, dtype=torch.long, device="cpu")
    blocks, causal = masking_utils.blockwise_overlay(index[None]), masking_utils.causal_mask_function
    known = {Pattern(True): masking_utils.or_masks(causal, blocks)}
    if isinstance(window, int):
        sliding, cut = Pattern(True, (window - 1, 0)), masking_utils.sliding_window_overlay(window)
        known[sliding] = masking_utils.or_masks(masking_utils.sliding_window_causal_mask_function(window), blocks)
        known[sliding._replace(window_cuts_blocks=True)] = masking_utils.and_masks(known[Pattern(True)], cut)
    try:
        steps = _steps(function, index.to(device))
    except (IndexError, RuntimeError, TypeError, ValueError):  # a model's own function may take only scalars
        return None
    same = (pattern for pattern, other in known.items() if steps == _steps(other, index))
    return next((pattern._replace(table=_table(function, device)) for pattern in same), None)


def _plain_patterns(size: int | None) -> Iterator[tuple[Pattern, Callable[..., Any]]]:
    if size is None:
        yield Pattern(True), masking_utils.causal_mask_function
        yield Pattern(False), masking_utils.bidirectional_mask_function
    else:
        # A causal window's size counts the query's own key. A bidirectional one's is its reach to each side.
        yield Pattern(True, (size - 1, 0)), masking_utils.sliding_window_causal_mask_function(size)
        yield Pattern(False, (size, size)), masking_utils.sliding_window_bidirectional_mask_function(size)


def _packed(function: Callable[..., Any], table: torch.Tensor) -> Callable[..., Any]:
    """As Transformers wraps a function for a packed batch."""
    if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        function = masking_utils.remap_positions_for_packed_sequence(function, table)
    return masking_utils.and_masks(function, masking_utils.packed_sequence_mask_function(table))


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.tables: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps.append((func, [value for value in args if isinstance(value, int)]))
        if func == torch.Tensor.__getitem__:
            self.tables.append(args[0])
        return func(*args, **(kwargs or {}))


def _recorded(function: Callable[..., Any], index: torch.Tensor) -> _Recorder:
    recorder = _Recorder()
    with recorder:
        function(index, index, index, index)
    return recorder


def _steps(function: Callable[..., Any], index: torch.Tensor) -> list[Any]:
    return _recorded(function, index).steps


def _table(function: Callable[..., Any], device: Any) -> torch.Tensor:
    """The first tensor that it looks its indices up in."""
    return _recorded(function, torch.zeros(1, dtype=torch.long, device=device)).tables[0].to(device)
