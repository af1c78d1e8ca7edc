"""The benchmark's other softmax and inverse rows, at sizes that the host can run."""

import pytest
import torch

from portakern.bench import inverse, measure, plot, softmax

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("set_up", "sizes"),
    [
        (softmax.backward, (8, 301)),
        (softmax.loss, (8, 301)),
        (softmax.along_the_middle, (4, 9, 10)),
        (inverse.packed, (64, 4, 256, 2)),
    ],
)
def test_a_row_tells_right_from_wrong(set_up, sizes):
    contest = set_up(CPU, *sizes)
    result = contest.ours()
    assert contest.error_share(result) <= 1 < contest.error_share(result * 1.2)


def test_the_sweep_is_drawn_as_bandwidth(tmp_path):
    results = [measure.Result("sweep", width, rate="2.00 TB/s", speedups={"copy": 0.5}) for width in ("32", "33")]
    figure = plot.new_figure()
    plot.save(figure, results, "CPU", tmp_path / "speed.png")
    curves = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert curves == {"copy": [[32, 4], [33, 4]], "portakern": [[32, 2], [33, 2]]}
