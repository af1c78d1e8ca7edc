"""`portakern bench --sweep`."""

import inspect
import math

import pytest
import torch

from portakern.tools.bench import measure, sweep
from portakern.tools.cli.bench import print_cliffs

OPS = ["attention", "softmax", "int8", "inverse"]


def sizes(row):
    return [size for size in row.set_up.keywords.values() if type(size) is int]


@pytest.mark.parametrize("op", OPS)
def test_shapes_are_seeded_varied_and_whole(op):
    rows = sweep.rows(op, 300)
    assert [row.shape for row in sweep.rows(op, 100)] == [row.shape for row in rows[:100]]
    assert len({row.shape for row in rows[:100]}) >= 90
    for row in rows:
        inspect.signature(row.set_up).bind("device")
        assert min(sizes(row)) >= 1


@pytest.mark.parametrize("op", ["softmax", "int8", "inverse"])
def test_the_smallest_shape_is_checked_and_timed(op):
    result = measure.measure(min(sweep.rows(op, 100), key=lambda row: math.prod(sizes(row))), torch.device("cpu"))
    assert result.wrong is None
    assert result.speedups


def test_a_cliff_is_judged_by_the_best_peer_and_not_by_a_copy(capsys):
    speedups = ({"torch": 1.5, "copy": 0.4}, {"FA-2": 1.2, "cuDNN": 0.7}, {}, {"FLA": 0.5})
    results = [measure.Result("table", f"shape {n}", speedups=ratios) for n, ratios in enumerate(speedups)]
    assert sweep.cliffs(results) == [(0.5, "FLA", results[3]), (0.7, "cuDNN", results[1])]
    print_cliffs(results)
    assert "2 of 4 shapes" in capsys.readouterr().out
