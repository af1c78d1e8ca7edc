"""A record of calls holds all that chooses their kernels, and warming it shows no script a made-up result."""

import json
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from op_calls import CALLS, both_passes
from paths import SUPPORT
from test_cache import FILL, RECORD, command, start_child, status_of
from toolchains import require
from torch._subclasses import FakeTensorMode

import portakern as pk
from portakern.runtime import compilers, records, settings, targets
from portakern.tools import warming

CPU = torch.device("cpu")


def every_op(device):
    for call in CALLS.values():
        both_passes(call, call.inputs(20, device, learning=True))
        call(*call.inputs(20, device))


def chosen_by_settings(device):
    x = torch.zeros(129 * 64, device=device)[1:][: 64 * 128].view(64, 128)
    pk.softmax(x)  # misaligned
    pk.softmax(x.clone().T)
    with pk.config(lowering="alias", shared_limit=49152):
        pk.Kernel(FILL, "fill", {"VALUE": 3, "UNUSED": torch.bfloat16})(x.int(), grid=1)
    pk.Kernel(FILL, "fill", {"VALUE": 4}).prepare(x.int(), grid=1)(x.int())
    q = torch.zeros(1, 300, 1, 32, device=device, requires_grad=True)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.use_deterministic_algorithms(True)
    try:
        pk.attention(q, q, q).sum().backward()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.use_deterministic_algorithms(False)


def recorded(path, code):
    environment = {**os.environ, "PORTAKERN_RECORD": str(path)}
    environment["PYTHONPATH"] = os.pathsep.join([str(SUPPORT), *sys.path])
    subprocess.run([sys.executable, "-c", f"from test_recording import *; {code}"], env=environment, check=True)
    return list(records.read(path).values())


def built(work):
    device = warming.like_present(CPU)
    work(device)
    return device.images


def replayed(calls):
    return built(lambda device: [warming.replay(device, call) for call in calls])


def describe_everything():
    every_op("meta")
    chosen_by_settings("meta")


@pytest.mark.slow
def test_a_record_of_meta_tensors_builds_the_kernels_that_true_calls_use(tmp_path):
    def make_calls(device):
        with settings.override(device=device):
            every_op("cpu")
            chosen_by_settings("cpu")

    calls = recorded(tmp_path / "calls", "describe_everything()")
    assert replayed(calls) == built(make_calls)
    assert [call.config for call in calls if call.config] == [{"lowering": "alias", "shared_limit": 49152}]
    assert not settings.allows_tf32() and not torch.are_deterministic_algorithms_enabled()


def run_then_fake(device):
    def calls():
        x = torch.ones(5, 301, dtype=torch.bfloat16, device=device)
        pk.log_softmax(x)  # which would skip the dispatcher
        pk.log_softmax(x.requires_grad_()).backward(x.detach())
        pk.Kernel(FILL, "fill", {"VALUE": 3})(out := x.int(), grid=1)
        return out

    assert calls()[0, 0] == 3
    lines = Path(os.environ["PORTAKERN_RECORD"]).read_text()
    with FakeTensorMode():
        calls()
        assert Path(os.environ["PORTAKERN_RECORD"]).read_text() == lines
        pk.log_softmax(torch.ones(7, device=device))
    compiled = torch.compile(lambda x: pk.log_softmax(x, -1), backend="aot_eager", dynamic=True, fullgraph=True)
    compiled(torch.ones(9, device=device))


def test_true_fake_and_compiled_calls_are_recorded_alike(tmp_path, device):
    calls = recorded(tmp_path / "new folder/calls", f"run_then_fake({str(device)!r})")
    assert [call.name for call in calls] == ["softmax", "softmax_backward", "fill", "softmax", "softmax"]
    assert [call.arguments["x"].shape for call in calls if call.name == "softmax"] == [[5, 301], [7], [9]]


def test_a_script_that_saves_its_results_saves_true_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("save.py").write_text(
        "import torch, portakern as pk\ntorch.save(pk.quantize(torch.eye(16)).dequantize(), 'weights.pt')"
    )
    assert command("warm", "save.py")["targets"][0]["kernels"] == 2
    torch.testing.assert_close(torch.load("weights.pt"), torch.eye(16))


@pytest.mark.parametrize(("text", "reason"), [("raise SystemExit(3)", "status 3"), ("pass", "has no calls")])
def test_a_script_that_warms_nothing_fails(tmp_path, text, reason):
    (tmp_path / "calls.py").write_text(text)
    assert reason in command("warm", tmp_path / "calls.py", status=1)["error"]


def softmax_of(*shape, **changes):
    x = records.Layout(torch.bfloat16, list(shape), list(torch.empty(shape, device="meta").stride()), 0)
    arguments = {"x": x, "dim": -1, "scale": 1.0, "causal": False, "log": True} | changes
    return records.Call("softmax", arguments, {}, False, False)


def test_a_call_may_be_larger_than_this_machines_memory():
    assert replayed([softmax_of(2**21, 2**17)])  # 512 GiB in, and as much out


def test_a_record_of_format_1_is_built(tmp_path):
    resaved = tmp_path / "calls.txt"
    resaved.write_bytes(b"\xef\xbb\xbf" + RECORD.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    assert list(records.read(resaved).values()) == list(records.read(RECORD).values())
    assert command("warm", RECORD, resaved)["targets"][0]["kernels"] == 3
    records.Writer(resaved).add(softmax_of(3))
    assert list(records.read(resaved).values()) == [*records.read(RECORD).values(), softmax_of(3)]


def test_a_gpus_self_test_is_built_with_the_lowering_that_needs_it():
    target = targets.find("sm_80")
    require(compilers.native, target)
    device = warming.like_absent(target, 108)
    warming.replay(device, records.Call("fill", {"VALUE": 3}, {"lowering": "alias"}, False, False, FILL))
    assert len(device.images) == 2


@pytest.mark.parametrize(
    ("old", "new", "status", "reason"),
    [
        (b"false}", b"fal", 2, "is damaged"),
        (b'"format": 1', b'"format": 2', 2, "has format 2, not 1"),
        (b"float32", b"nn", 2, "is damaged"),
        (b'"shape": [', b'"shape": [-', 2, "is damaged"),
        (b'"name"', b'"\xff\x00"', 2, "is damaged"),
        (b"{", b"[" * 10**5, 2, "is damaged"),
        (b'"chunked_inverse"', b'"__class__"', 1, "has no op __class__"),
        (b'"upper"', b'"lower"', 1, "record the calls again"),
        (b"16, 16]", b"16, 17]", 1, "[..., C, C]"),
    ],
    ids=range(9),
)
def test_a_damaged_record_is_refused_by_its_line(tmp_path, old, new, status, reason):
    first = RECORD.read_bytes().splitlines()[0]
    (tmp_path / "calls").write_bytes(b"\n" + first.replace(old, new, 1))
    error = command("warm", tmp_path / "calls", status=status)["error"]
    assert reason in error and "line 2 of" in error


@pytest.mark.parametrize("text", ["import torch\n", json.dumps({"format": 1, "winners": {}})])
def test_recording_leaves_another_kind_of_file_alone(tmp_path, text):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(ValueError, match="not a record"):
        records.Writer(tmp_path / "mine").add(softmax_of(3))
    assert (tmp_path / "mine").read_text() == text


def test_processes_and_threads_record_each_call_once(tmp_path):
    writer, calls = records.Writer(tmp_path / "calls"), [softmax_of(n + 1) for n in range(200)]

    def in_threads():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(writer.add, calls * 2))

    assert list(map(status_of, [start_child(in_threads) for _ in range(4)])) == [0] * 4
    assert sorted(records.read(tmp_path / "calls").values(), key=lambda call: call.arguments["x"].shape) == calls


def test_a_full_disk_leaves_whole_lines(tmp_path):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "calls").stat().st_size + 10,) * 2)
        with pytest.raises(OSError, match="too large"):
            writer.add(softmax_of(2))
        return True

    writer = records.Writer(tmp_path / "calls")
    writer.add(softmax_of(1))
    assert status_of(start_child(fill)) == 0
    assert list(records.read(tmp_path / "calls").values()) == [softmax_of(1)]
