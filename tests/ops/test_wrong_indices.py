"""Index tensors are never read back, so they may hold anything. No value leads a kernel outside its tensors."""

import random
import signal
import subprocess
import sys

import pytest
import torch
from configs import GPU_CONFIGS
from fences import FencedTrial
from op_calls import BF16, FP32, HEADS, SIZE
from paths import SUPPORT

import portakern as pk
from portakern.flash_attn import flash_attn_with_kvcache
from portakern.suite.accuracy import require_equal
from portakern.suite.attention_gradients import deterministic

DRAWS = 6
# The two kinds of pipeline read rows in different ways. Each has one type of index, to halve the kernels.
PLACES = [("cpu", {"emulate": "sm_90a"}, torch.int64), ("cpu", {"emulate": "gfx942"}, torch.int32)]
PLACES += [("cuda", config, index) for config in GPU_CONFIGS.values() for index in (torch.int32, torch.int64)]


class WildTrial(FencedTrial):
    def __init__(self, device, seed, index):
        super().__init__(device, seed)
        self.draw, self.index = random.Random(seed), index

    def wild(self, *shape, size):
        """Right values for something of that size, beside ones just outside, far outside, and right but for 2**32."""
        info, draw = torch.iinfo(self.index), self.draw

        def value():
            right = draw.randrange(size)
            wraps = (right + 2**32, right - 2**32, 2**31) if info.bits == 64 else ()
            return (
                right
                if draw.random() < 0.6
                else draw.choice((-1, size, size + 1, 9 * size, info.min, info.max, *wraps))
            )

        return self.tensor([value() for _ in range(torch.Size(shape).numel())], self.index).view(shape)

    def heads(self, *leading):
        return self.normal(*leading, HEADS, SIZE, dtype=BF16)

    def both_passes(self, op, *learnt, **options):
        leaves = [x.detach().requires_grad_() for x in learnt]
        result = op(*leaves, **options)
        return result.detach(), *torch.autograd.grad(
            result, leaves, self.tensor(torch.ones(result.shape), result.dtype)
        )


def require_all_equal(ours, expected):
    for pair in zip(ours, expected, strict=True):
        require_equal(*pair)


def offsets_of_attention(trial):
    """Rising offsets are clamped. Where they fall the result is unspecified, and only the fences can tell."""
    q, k, v = trial.heads(150), trial.heads(200), trial.heads(200)
    offsets = [trial.wild(7, size=len(x)) for x in (q, k)]

    def passes(of_queries, of_keys):
        return trial.both_passes(pk.attention, q, k, v, cu_seqlens_q=of_queries, cu_seqlens_k=of_keys, causal=True)

    passes(*offsets)
    with deterministic():
        passes(*offsets)
        rising = [trial.tensor(values.sort().values, trial.index) for values in offsets]
        require_all_equal(passes(*rising), passes(rising[0].clamp(0, len(q)), rising[1].clamp(0, len(k))))


def key_lengths(trial):
    q, k, v, lengths = trial.heads(5, 3), trial.heads(5, 70), trial.heads(5, 70), trial.wild(5, size=70)
    ours, expected = (trial.both_passes(pk.attention, q, k, v, kv_lens=x) for x in (lengths, lengths.clamp(0, 70)))
    for tensor in expected:
        tensor[lengths > 70] = torch.nan
    require_all_equal(ours, expected)


def pages(trial):
    q, k, v = trial.heads(8, 1), trial.heads(5, 16), trial.heads(5, 16)
    table, lengths = trial.wild(8, 3, size=5), trial.wild(8, size=48)
    expected = pk.attention(q, k, v, block_table=table.clamp(0, 4), kv_lens=lengths.clamp(0, 48))
    is_used = torch.arange(3, device=trial.device) * 16 < lengths[:, None]
    expected[(is_used & (table != table.clamp(0, 4))).any(1) | (lengths > 48)] = torch.nan
    require_equal(pk.attention(q, k, v, block_table=table, kv_lens=lengths), expected)
    pk.attention(q[:, 0], k, v, block_table=table, kv_lens=lengths, cu_seqlens_q=trial.wild(9, size=8))


def appending(trial):
    """A token that has no place is dropped, so the rest of the cache stays as it was."""
    new, caches = trial.heads(8, 1), [trial.heads(5, 16) for _ in range(2)]
    table, lengths, before = trial.wild(8, 3, size=5), trial.wild(8, size=48), caches[0].clone()
    flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=lengths, block_table=table)
    places = [
        (row[at // 16], at % 16) for row, at in zip(table.tolist(), lengths.tolist(), strict=True) if 0 <= at < 48
    ]
    changed = (caches[0] != before).flatten(2).any(2).nonzero().tolist()
    assert set(map(tuple, changed)) == {(page, row) for page, row in places if 0 <= page < 5}


def positions(trial):
    x, at = trial.heads(2, 9), trial.wild(2, 9, size=20)
    tables = {name: trial.normal(20, SIZE // 2, dtype=FP32) for name in ("cos", "sin")}
    expected = trial.both_passes(pk.rope, x, positions=at.clamp(0, 19), **tables)
    for tensor in expected:
        tensor[at != at.clamp(0, 19)] = torch.nan
    require_all_equal(trial.both_passes(pk.rope, x, positions=at, **tables), expected)


def targets(trial):
    logits, target = trial.normal(12, 301, dtype=BF16), trial.wild(12, size=301)
    expected = trial.both_passes(pk.cross_entropy, logits, target=target.clamp(0, 300), reduction="none")
    for tensor in expected:
        tensor[target != target.clamp(0, 300)] = torch.nan
    require_all_equal(trial.both_passes(pk.cross_entropy, logits, target=target, reduction="none"), expected)


def offsets_of_the_inverse(trial):
    a, offsets = trial.normal(1, 70, 2, 16, dtype=FP32, scale=0.2), trial.wild(7, size=70)

    def passes(offsets):
        return trial.both_passes(pk.chunked_inverse, a, layout="bsnd", cu_seqlens=offsets)

    passes(offsets)
    rising = trial.tensor(offsets.sort().values, trial.index)
    require_all_equal(passes(rising), passes(rising.clamp(0, 70)))


def offsets_of_experts(trial):
    w = pk.reference.quantize(trial.normal(6, 24, 128, dtype=FP32), rotate=True)
    for rows in (9, 70):
        x, offsets = trial.normal(rows, 128, dtype=BF16), trial.wild(7, size=rows)
        tame = offsets.clamp(0, rows).cummax(0).values
        require_all_equal(*(trial.both_passes(pk.grouped_linear, x, weight=w, offsets=at) for at in (offsets, tame)))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config", "index"), PLACES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        offsets_of_attention,
        key_lengths,
        pages,
        appending,
        positions,
        targets,
        offsets_of_the_inverse,
        offsets_of_experts,
    ],
)
def test_wild_values(case, kind, config, index, request):
    device = request.getfixturevalue("gpu") if kind == "cuda" else torch.device("cpu")
    for seed in range(max(DRAWS, (request.config.getoption("cases") or 0) // 50)):
        with pk.config(**config), WildTrial(device, seed, index).guarding() as trial:
            case(trial)


STRAY_READ = """
import os, resource, torch, portakern as pk
from fences import FencedTrial
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
source = "struct Args { float* x; int at; }; PK_KERNEL(k, Args, pk::NoShared, 1, 1) { *args.x = args.x[args.at]; }"
kernel = pk.Kernel(source, "k")
kernel(torch.zeros(1), 0, grid=1)
for seed, at in ((0, 3), (0, 4), (1, -1)):
    if not (child := os.fork()):
        kernel(FencedTrial(torch.device("cpu"), seed).normal(4, dtype=torch.float32), at, grid=1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_the_fences_catch_a_read_of_the_next_element():
    program = f"import sys; sys.path.append({str(SUPPORT)!r})\n{STRAY_READ}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert list(map(int, done.stdout.split())) == [0, -signal.SIGSEGV, -signal.SIGSEGV]
