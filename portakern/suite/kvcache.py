"""The cases of appending to a cache, and of 8-bit and latent ones."""

from __future__ import annotations

from typing import Any

import torch

from portakern import reference
from portakern.ops.attention import attention
from portakern.ops.attention.cache_append import append_to_cache, cache_append
from portakern.suite.accuracy import error_share, require_equal
from portakern.suite.attention import random
from portakern.suite.attention_inputs import BF16, FP8, FP16, FP32, INT8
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


def quantizing(trial: Trial, cache: torch.dtype, paged: bool, dtype: torch.dtype = BF16, latent: bool = False) -> None:
    """The keys' scales are written and the values' are read. The second sequence's last token has no room."""
    k_cache, v_cache = (trial.integers(3, 5, 16, size, low=0, high=99).view(cache).transpose(1, 2) for size in (72, 40))
    k, v = trial.normal(2, 4, 5, 112, dtype=dtype).split((72, 40), -1)
    k[0, 0, 0], k[0, 1, 1, 3], v[0, 0, 0, :2] = 0, torch.nan, trial.tensor([torch.inf, torch.nan], dtype)
    v[0, 1, 0] = torch.arange(-20, 20) / 4  # with a scale of a half, ties; in fp8, with 64, subnormal ones
    k_scale, v_scale = trial.normal(3, 16, 5, dtype=FP32), trial.tensor([0.5, 0.01, 0.003, 64, 1], FP32)
    v[0, 1, 3] = v[0, 1, 0] / 4
    lengths = trial.tensor([14, 29] if paged else [0, 13], torch.int32)
    table = trial.tensor([[2, 0], [-1, 1]], torch.int32) if paged else None

    def appended(append: Any, k_cache: Any, v_cache: Any, k_scale: Any) -> list[torch.Tensor]:
        values = (k_cache[..., :40], k_scale) if latent else (v_cache, v_scale)
        append(k_cache, values[0], k, v, lengths, block_table=table, k_scale=k_scale, v_scale=values[1])
        return [k_cache.float(), v_cache.float(), k_scale]

    expected = appended(reference.append_to_cache, k_cache.clone(), v_cache.clone(), k_scale.clone())
    for ours, theirs in zip(appended(append_to_cache, k_cache, v_cache, k_scale), expected, strict=True):
        require_equal(ours, theirs)


def every_byte(trial: Trial, cache: torch.dtype, dtype: torch.dtype = BF16) -> None:
    """With one key, the output is its value."""
    codes = trial.tensor(torch.arange(-128, 128).view(2, 1, 1, 128).repeat(2, 1, 1, 1), INT8)
    codes[:2, ..., -1] = 0
    q, v = trial.normal(4, 1, 4, 128, dtype=dtype), codes.view(cache)
    expected = (v.float() / 4).to(dtype).expand(-1, -1, 4, -1)
    require_equal(attention(q, torch.zeros_like(v), v, v_scale=0.25), expected)


CASES = Cases("attention")
CASES.add(appending, paged=True)
CASES.add(appending, paged=False)
CASES.add(appending, Scale.FULL, paged=True, dtype=FP16, interleaved=False, index=torch.int64)
CASES.add(appending, Scale.FULL, paged=False, dtype=FP32, interleaved=False)
CASES.add(appending_by_wrong_indices)
CASES.add(appending_by_wrong_indices, Scale.FULL, index=torch.int64)
CASES.add(quantizing, cache=INT8, paged=True)
CASES.add(quantizing, cache=INT8, paged=False, latent=True)
CASES.add(quantizing, cache=FP8, paged=False)
CASES.add(quantizing, Scale.FULL, cache=FP8, paged=True, dtype=FP32)

CASES.add(every_byte, Scale.FULL, cache=INT8)
CASES.add(every_byte, cache=FP8)
CASES.add(random, cache=INT8, Tq=1, H=4, Hkv=1, kv_lens=(0, 1, 300, 128), page=16)
CASES.add(random, Scale.FULL, cache=FP8, dtype=FP16, D=72, Dv=40, Tq=70, Tk=200, kv_lens=(150,), causal=True)
CASES.add(random, Scale.FULL, cache=INT8, dtype=FP32, D=64, packed=(70, 0, 20), H=2, scales="heads", window=(30, 0))
CASES.add(random, Scale.FULL, cache=FP8, Tq=1, Tk=2100, H=4, Hkv=1, scales="none")
CASES.add(random, latent=True, D=576, Dv=512, Tq=1, H=5, Hkv=1, kv_lens=(150, 3), page=16)
CASES.add(random, Scale.FULL, latent=True, D=576, Dv=512, Tq=2, Tk=700, H=40, Hkv=1, causal=True, sinks=True)
CASES.add(random, Scale.FULL, latent=True, cache=FP8, D=320, Dv=256, Tq=1, Tk=90, H=4, Hkv=2, kv_lens=(70,))
CASES.add(random, Scale.FULL, latent=True, dtype=FP32, D=576, Dv=512, Tq=1, Tk=40, H=4, Hkv=1)
for _page in (0, 16):
    _long = {"Tq": 1, "Tk": 5000, "kv_lens": (5000, 3, 4097), "page": _page}
    CASES.add(random, Scale.GPU, latent=True, D=576, Dv=512, H=128, Hkv=1, **_long)
    CASES.add(random, Scale.GPU, latent=True, cache=INT8, D=576, Dv=512, H=16, Hkv=1, **_long)
    for _cache in (INT8, FP8):
        CASES.add(random, Scale.GPU, cache=_cache, H=32, Hkv=8, **_long)
CASES.add(random, Scale.GPU, cache=INT8, D=256, B=3, Tq=700, Tk=1100, H=16, Hkv=4, causal=True)
