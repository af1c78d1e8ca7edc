"""Dropout's seed, for one part of an attention that was cut up."""

from __future__ import annotations

import torch

# The kernels add a sequence's number to the seed, so the parts' seeds lie far apart: 2**32 over the golden ratio.
_STRIDE = 0x9E3779B9


def seed_of_part(seed: torch.Tensor, part: int) -> torch.Tensor:
    return (seed + part * _STRIDE) % 2**32
