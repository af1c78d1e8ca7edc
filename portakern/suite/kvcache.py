"""The cases of appending to a cache."""

from __future__ import annotations

from typing import Any

import torch

from portakern import reference
from portakern.ops.attention.cache_append import cache_append
from portakern.suite.accuracy import error_share, require_equal
from portakern.suite.attention_inputs import BF16, FP16, FP32
from portakern.suite.case import Cases, Scale, Trial, widened


def _tables(trial: Trial, positions: int, pairs: int) -> list[torch.Tensor]:
    angles = trial.normal(positions, pairs, dtype=FP32, scale=3)
    return [trial.tensor(angles.cos(), FP32), trial.tensor(angles.sin(), FP32)]


def appending(
    trial: Trial, paged: bool, dtype: torch.dtype = BF16, interleaved: bool = True, index: torch.dtype = torch.int32
) -> None:
    """Across a page's border and up to the last place, from slices of one projection into caches with heads first."""
    caches = [trial.normal(5, 7, 16, size, dtype=dtype).transpose(1, 2) for size in (40, 24)]
    k, v = trial.normal(2, 5, 7, 64, dtype=dtype).split((40, 24), -1)
    lengths = trial.tensor([14, 27] if paged else [0, 11], index)
    pages = trial.tensor([[3, 0], [1, 4]], index) if paged else None
    tables = _tables(trial, 32, 12)

    def expected(*tensors: Any) -> list[torch.Tensor]:
        copies = [cache.clone() for cache in tensors[:2]]
        reference.flash_attn_with_kvcache(
            tensors[2], *copies, *tensors[2:], cache_seqlens=lengths, block_table=pages, rotary_interleaved=interleaved
        )
        return copies

    given = (*caches, k, v, *tables)
    truth, baseline, before = expected(*widened(given)), expected(*given), caches[0].clone()
    cache_append(caches[0], caches[1], k, v, lengths, pages, tables[0], tables[1], interleaved)
    trial.within(error_share(caches[0], truth[0], baseline[0]))
    untouched = truth[0] == before
    require_equal(caches[0][untouched], before[untouched])
    require_equal(caches[1], baseline[1])


def appending_by_wrong_indices(trial: Trial, index: torch.dtype = torch.int32) -> None:
    """A token with no room leaves a length past the capacity, and one past the rotary tables is NaN."""
    info = torch.iinfo(index)
    lengths = trial.tensor([info.min, info.max, 0, 0, 0, -1, 31, 15], index)
    pages = trial.tensor([[0, 0], [0, 0], [-1, 0], [3, 0], [info.min, 0], [1, 0], [0, 2], [0, info.max]], index)
    k_cache, v_cache = (trial.normal(3, 16, 1, 8, dtype=BF16) for _ in range(2))
    new, (cos, sin) = trial.normal(8, 2, 1, 8, dtype=BF16), _tables(trial, 20, 2)
    cos.fill_(1), sin.zero_()
    expected = [k_cache.clone(), v_cache.clone()]
    for cache in expected:
        cache[1, 0], cache[2, 15], cache[0, 15] = new[5, 1], new[6, 0], new[7, 0]
    expected[0][2, 15, :, :4] = torch.nan
    cache_append(k_cache, v_cache, new, new, lengths, pages, cos, sin, True, ends := torch.empty_like(lengths))
    require_equal(ends, trial.tensor([33, 33, 2, 2, 2, 33, 33, 17], index))
    require_equal(k_cache, expected[0])
    require_equal(v_cache, expected[1])


CASES = Cases("attention")
CASES.add(appending, paged=True)
CASES.add(appending, paged=False)
CASES.add(appending, Scale.FULL, paged=True, dtype=FP16, interleaved=False, index=torch.int64)
CASES.add(appending, Scale.FULL, paged=False, dtype=FP32, interleaved=False)
CASES.add(appending_by_wrong_indices)
CASES.add(appending_by_wrong_indices, Scale.FULL, index=torch.int64)
