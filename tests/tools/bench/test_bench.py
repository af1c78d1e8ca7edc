"""The benchmark's rows, at sizes that the host can run."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_map

from portakern.tools import bench
from portakern.tools.bench import gated_delta, generation, linear_loss, measure, models, plot
from portakern.tools.cli import bench as command
from portakern.tools.cli.common import Op

CPU = torch.device("cpu")


def test_a_wrong_result_has_no_time():
    row = measure.Row("table", "shape", lambda _: measure.Contest(lambda: 0, {"peer": lambda: 0}, lambda _: 1.5))
    result = measure.measure(row, CPU)
    assert (result.microseconds, result.speedups) == (None, {})
    assert "1.5 times" in result.wrong


def test_sides_take_turns_and_have_their_medians():
    times = iter([1, 2, 50, 90, 3, 6])
    contest = measure.Contest(int, {"peer": int}, lambda _: 0, timer=lambda *_: next(times), rounds=3)
    result = measure.measure(measure.Row("table", "shape", lambda _: contest), CPU)
    assert (result.microseconds, result.speedups) == (3, {"peer": 2})


def test_a_peer_may_refuse_or_be_left_out():
    peers = {"torch": int, "FA-4": lambda: int("D80"), "FLA": pytest.fail}
    row = measure.Row("table", "shape", lambda _: measure.Contest(int, peers, lambda _: 0))
    result = measure.measure(row.without(["fla"]), CPU)
    assert (list(result.speedups), list(result.skipped_peers)) == (["torch"], ["FA-4"])


def test_rows_are_checked_timed_and_drawn(tmp_path):
    set_ups = [
        lambda device: bench.attention.forward(device, 1, 2, 1, 40, 128, causal=True),
        lambda device: bench.softmax.forward(device, 8, 100),
        lambda device: bench.int8.matmul(device, 32, 32, 32),
        lambda device: bench.inverse.inverse(device, 16, 1, 64, 2),
    ]
    results = [measure.measure(measure.Row(f"table {n}", "shape", set_up), CPU) for n, set_up in enumerate(set_ups)]
    assert [result.wrong for result in results] == [None] * 4
    assert "cuDNN" in results[0].skipped_peers
    assert measure.mean_speedups(results)["table 1"]["copy"] == pytest.approx(results[1].speedups["copy"])
    plot.save(plot.new_figure(), results, "CPU", tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("set_up", "sizes"),
    [
        (bench.attention.merge, (3, 9, 2, 64)),
        (bench.attention.host_time_with_gradients, ()),
        (bench.int8.host_time, (128,)),
        (bench.packed.layer, ("Q4_K", 1, 32, 1024)),
        (bench.packed.layer, ("Q4_K", 260, 32, 1024)),
        (bench.packed.experts, ("int8", 4, 32, 128, 40)),
        (bench.softmax.backward, (8, 301)),
        (bench.softmax.loss, (8, 301)),
        (linear_loss.product, (40, 32, 104)),
        (bench.softmax.along_the_middle, (4, 9, 10)),
        (bench.inverse.packed, (64, 4, 256, 2)),
    ],
)
def test_a_row_tells_right_from_wrong(set_up, sizes):
    contest = set_up(CPU, *sizes)
    result = contest.ours()
    assert contest.error_share(result) <= 1 < contest.error_share(result * 1.2)


@pytest.mark.parametrize("learns", [False, True])
def test_the_fused_loss_is_judged_by_each_gradient(learns):
    contest = linear_loss.loss(CPU, 40, 32, 100, learns)
    *others, last = contest.ours()
    assert contest.error_share([*others, last]) <= 1 < contest.error_share([*others, last * 1.2])


def test_the_sweep_is_drawn_as_bandwidth(tmp_path):
    results = [measure.Result("sweep", width, rate="2.00 TB/s", speedups={"copy": 0.5}) for width in ("32", "33")]
    figure = plot.new_figure()
    plot.save(figure, results, "CPU", tmp_path / "speed.png")
    curves = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert curves == {"copy": [[32, 4], [33, 4]], "portakern": [[32, 2], [33, 2]]}


def test_attentions_host_time_row_compares_like_with_like():
    contest = bench.attention.host_time(CPU)
    torch.testing.assert_close(contest.ours(), contest.peers["torch"]().transpose(1, 2), atol=2e-2, rtol=0)


@pytest.mark.slow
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


@pytest.mark.parametrize("weights", ["bf16", "int8", "Q4_K_M"])
def test_generation_is_checked_and_given_in_tokens_a_second(weights, capsys):
    pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 64}
    contest = generation.contest(CPU, weights, sizes, prompt=12, tokens=3)
    result = contest.ours()
    assert contest.error_share(result) <= 1 < contest.error_share(result._replace(last_logits=result.last_logits * 1.2))
    command.print_results([measure.measure(measure.Row("generation", "shape", lambda _: contest), CPU)])
    assert capsys.readouterr().out.count("tokens/s") == 2


@pytest.mark.parametrize("learns", [False, True])
def test_a_qwen_layer_is_judged_without_its_peer(learns, monkeypatch):
    """FLA, which the stock layer uses if it is installed, refuses its backward pass on some GPUs."""
    linear_attention = pytest.importorskip("portakern.integrations.transformers.linear_attention")
    sizes = {"hidden_size": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    contest = gated_delta.layer(CPU, learns, T=70, **sizes)
    assert contest.error_share(contest.peers["Transformers"]()) <= 1

    def refuse(*_, **__):
        raise RuntimeError("not on this GPU")

    rule = linear_attention._with_our_rule(refuse)
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.torch_chunk_gated_delta_rule", rule)
    result = measure.measure(measure.Row("layer", "shape", lambda _: contest), CPU)
    assert (result.wrong, result.skipped_peers) == (None, {"Transformers": "not on this GPU"})
    *others, last = contest.ours()
    assert len(others) == learns
    assert contest.error_share([*others, last * 1.2]) > 1


def test_models_are_timed_unless_ops_are_chosen():
    assert command.chosen_rows(None, False) == [row for rows in bench.ROWS.values() for row in rows]
    assert command.chosen_rows(None, True) == bench.ROWS["models"]
    assert command.chosen_rows([Op.int8], False) == bench.ROWS["int8"]
    assert command.chosen_rows([Op.int8], True) == bench.ROWS["int8"] + bench.ROWS["models"]


def test_a_row_whose_library_is_missing_is_skipped(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    results = [measure.measure(row, CPU) for row in gated_delta.LAYER_ROWS]
    assert [(result.wrong, result.microseconds) for result in results] == [(None, None)] * 2
    command.print_results(results)
    assert capsys.readouterr().out.count("skipped: ") == 2
    plot.save(plot.new_figure(), results, "CPU", tmp_path / "speed.png")
