"""The benchmark's whole models, at sizes that the host can run."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_map

from portakern import bench
from portakern.bench import gated_delta, measure, models, plot
from portakern.cli import bench as command
from portakern.cli.common import Op


@pytest.mark.parametrize(
    ("set_up", "sizes"),
    [
        (models.training, {"B": 2, "T": 16, "layers": 1, "width": 64, "heads": 2, "vocabulary": 100}),
        (models.prefill, {"T": 16, "layers": 2, "width": 128, "hidden": 128, "heads": 4, "kv_heads": 2}),
    ],
    ids=["training", "prefill"],
)
def test_a_model_tells_right_from_wrong_and_its_peers_agree(device, set_up, sizes):
    torch.compiler.reset()
    torch.manual_seed(0)
    contest = set_up(device, **sizes, backend="inductor" if device.type == "cuda" else "aot_eager")
    result = contest.ours()
    assert contest.error_share(result) <= 1 < contest.error_share(tree_map(lambda x: x * 1.1, result))
    assert contest.error_share(contest.peers["compiled"]()) <= 1


def test_models_are_timed_unless_ops_are_chosen():
    assert command.chosen_rows(None, False) == [row for rows in bench.ROWS.values() for row in rows]
    assert command.chosen_rows(None, True) == models.ROWS
    assert command.chosen_rows([Op.int8], False) == bench.ROWS["int8"]
    assert command.chosen_rows([Op.int8], True) == bench.ROWS["int8"] + models.ROWS


def test_a_row_whose_library_is_missing_is_skipped(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    results = [measure.measure(row, torch.device("cpu")) for row in gated_delta.ROWS]
    assert [(result.wrong, result.microseconds) for result in results] == [(None, None)] * 2
    command.print_results(results)
    assert capsys.readouterr().out.count("skipped: ") == 2
    plot.save(plot.new_figure(), results, "CPU", tmp_path / "speed.png")
