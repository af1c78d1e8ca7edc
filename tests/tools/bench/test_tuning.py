"""`portakern bench --tune`, on an emulated GPU. A timer that goes by the tiles stands in for the clock."""

import dataclasses
import functools
import json

import pytest
import torch
import typer
from typer.testing import CliRunner

import portakern as pk
from portakern.ops.int8 import product
from portakern.runtime import settings, targets, tuning
from portakern.tools import bench
from portakern.tools.bench import tune
from portakern.tools.bench.measure import Contest
from portakern.tools.cli import app
from portakern.tools.cli.bench import run_tuning

CPU, HOPPER = torch.device("cpu"), targets.find("sm_90a")
M, N, K = 120, 250, 300
Tiles = dataclasses.make_dataclass("Tiles", ["rows"], frozen=True)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTAKERN_TILES", str(tmp_path / "new folder" / "tiles.json"))
    with pk.config(emulate="sm_90a"):
        yield tuning.path()


def depth(target=HOPPER):
    return product.Choice(target, 2, M, N, K, product.Form()).tiles.depth


def workload(times, wrong_depth=None):
    def set_up(device):
        contest = bench.int8.matmul(device, M, N, K)
        share = (lambda _: 2.0) if depth() == wrong_depth else contest.error_share
        return dataclasses.replace(contest, error_share=share, timer=lambda *_: times[depth()])

    return [tune.Workload("int8", "small", [set_up])]


def test_the_winner_is_used_on_that_target_until_the_rule_wins_again(capsys):
    run_tuning(workload({64: 9, 128: 10, 256: 5}), CPU, as_json=True)
    assert json.loads(capsys.readouterr().out)["workloads"][0]["gain"] == pytest.approx(2)
    assert (depth(), depth(HOPPER.restricted(shared_limit=200_000))) == (256, 128)
    run_tuning(workload({64: 9.9, 128: 10, 256: 11}), CPU, as_json=False)
    assert depth() == 128


def test_shapes_that_the_rule_treats_differently_have_a_winner_each():
    def tiles(ruled):
        candidates = [Tiles(rows) for rows in (1, 2, 3, 4)]
        return tuning.choose("made up", HOPPER, "", Tiles(ruled), lambda: candidates).rows

    def shape(ruled, best):
        return lambda _: Contest(lambda: tiles(ruled), {}, lambda _: 0, timer=lambda call, _: 1 + (call() != best))

    run_tuning([tune.Workload("made up", "two", [shape(1, best=3), shape(2, best=4)])], CPU, as_json=False)
    assert (tiles(1), tiles(2)) == (3, 4)


def test_a_wrong_result_never_wins(capsys):
    with pytest.raises(typer.Exit):
        run_tuning(workload({64: 9, 128: 10, 256: 5}, wrong_depth=256), CPU, as_json=False)
    assert "WRONG" in capsys.readouterr().out
    assert depth() == 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_other_decisions_are_kept(file, encoding):
    file.parent.mkdir()
    file.write_text('{"format": 1,\r\n"winners": {"another GPU": "rows=1"}}', encoding=encoding)
    tuning.remember({"this one": "rows=2"})
    assert tuning.read(file) == {"another GPU": "rows=1", "this one": "rows=2"}


def test_only_a_candidate_can_be_chosen():
    search = settings.TileSearch("int8")
    with settings.override(search=search):
        depth()
    tuning.remember({search.decision: tuning.described(dataclasses.replace(search.candidates[0], depth=4096))})
    assert depth() == 128


@pytest.mark.parametrize("text", ['{"format": 1, "winn', "[]", '{"format": 2, "winners": {}}'])
def test_a_file_that_cannot_be_used_is_left_alone(file, text):
    file.parent.mkdir()
    file.write_text(text)
    with pytest.warns(UserWarning, match="by its rule"):
        assert depth() == 128
    with pytest.raises(typer.Exit):
        run_tuning(workload({}), CPU, as_json=False)
    assert file.read_text() == text


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_attention_takes_its_last_candidate(direction):
    set_up = functools.partial(getattr(bench.attention, direction), CPU, B=1, H=2, Hkv=1, T=140, D=64, causal=True)
    search = settings.TileSearch(f"attention {direction}", -1)
    with pk.config(emulate="gfx942"), settings.override(search=search):
        contest = set_up()
        assert contest.error_share(contest.ours()) <= 1
    assert len(search.candidates) > 2


@pytest.mark.parametrize("arguments", [["--op", "softmax"], ["--models"]])
def test_wrong_usage(arguments):
    assert CliRunner().invoke(app, ["bench", "--tune", *arguments]).exit_code == 2
