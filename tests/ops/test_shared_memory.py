"""Every op has tiles that fit in each target's shared memory, and in the least that may be asked for."""

import itertools

import pytest
import torch

import portakern as pk
from portakern.ops.attention import backward, forward
from portakern.ops.attention.options import Extras, Options
from portakern.ops.attention.problem import Problem
from portakern.ops.attention.tiles import is_too_wide
from portakern.ops.checks import FLOATS
from portakern.runtime import settings, targets
from portakern.suite.case import Trial


@pytest.mark.parametrize("name", targets.TARGETS)
@pytest.mark.parametrize("limit", [None, 65536, settings.LEAST_SHARED_LIMIT])
def test_attention_has_a_tile_that_fits_for_every_head_size(name, limit):
    is_least = limit == settings.LEAST_SHARED_LIMIT
    for dtype, size, queries in itertools.product(FLOATS, range(32, 513 if is_least else 577, 32), (1, 4096)):
        lowering = "mma" if limit and dtype == torch.float32 and size > 128 else "auto"  # as docs/limits.md says
        target = targets.find(name).restricted(lowering, shared_limit=limit)
        q = torch.empty(1, queries, 1, size, dtype=dtype, device="meta")
        problem = Problem(q, q, q, Extras(), Options())
        tiles = [forward.Choice(problem, target, 100).tiles]
        if not is_least or size <= 256:
            for values_in_keys in (False, True):
                quantized = Problem(q, q.char(), q.char(), Extras(), Options(), values_in_keys=values_in_keys)
                forward.Choice(quantized, target.restricted("mma" if limit else "auto"), 100)
        if size <= 256 or (size <= 512 and not (limit and target.persistent_blocks)):
            if is_too_wide(target, problem):
                problem = Problem(*[q.new_empty(1, queries, 1, 512, dtype=torch.float32)] * 3, Extras(), Options())
            tiles.append(backward.Kernels(problem, target, 100).tiles)
        assert tiles[-1].config(problem, target)["shared_bytes"] <= target.shared_limit


def test_where_no_tile_fits_none_is_chosen():
    with (
        pk.config(emulate="sm_90a", shared_limit=65536),
        pytest.raises(NotImplementedError, match="no tile for this problem fits in 65536 bytes"),
    ):
        pk.attention(*[torch.zeros(1, 20, 1, 512)] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm_90a", "gfx942"])
def test_the_largest_tiles_run_in_the_least_shared_memory(name):
    """A launch is refused if the compiled kernel needs more than the limit, whatever the rule reckoned."""
    trial = Trial(torch.device("cpu"), 0)
    with pk.config(emulate=name, shared_limit=settings.LEAST_SHARED_LIMIT):
        trial.compare_gradients(pk.attention, *(trial.normal(1, 20, 1, 256, dtype=torch.bfloat16) for _ in range(3)))
        trial.compare_gradients(pk.chunked_inverse, trial.normal(128, 128, dtype=torch.float32, scale=0.1), factor=4)
        a = trial.integers(130, 300)
        assert torch.equal(pk.int8_matmul(a, a), a.int() @ a.int().T)
