"""The compile cache never makes a call fail, and never serves the wrong bytes."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from paths import DATA
from toolchains import require
from typer.testing import CliRunner

import portakern as pk
from portakern.ops import family
from portakern.ops.attention import family as attention_family
from portakern.ops.int8 import family as int8_family
from portakern.ops.inverse import family as inverse_family
from portakern.ops.plan import Plan
from portakern.runtime import cache, compilers, dispatch, settings, sources, targets
from portakern.runtime.compilers import cxx, fingerprints
from portakern.runtime.drivers import shared_objects
from portakern.tools import warming
from portakern.tools.cli import app

BINARY = cache.Binary(b"\x7fELF" + bytes(100), "a log")
NOBODY = 65534
RECORD = DATA / "calls-v1.jsonl"  # the calls of SCRIPT, and one of FILL
FILL = "struct Args { int* out; }; PK_KERNEL(fill, Args, pk::NoShared, 1, 1) { *args.out = VALUE; }"
NAMED_FILL = FILL.replace("int* out;", "PK_FIELDS(int* out;)")

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path / "a cache"))
    monkeypatch.delenv("PORTAKERN_CACHE_MIB", raising=False)
    return tmp_path / "a cache"


def builds(*keys, binary=BINARY):
    built = []
    for key in keys:
        assert cache.get_or_build(key, lambda: built.append(1) or binary) == binary
    return len(built)


def filled(kernel):
    out = torch.zeros(1, dtype=torch.int32)
    kernel(out, grid=1)
    return out.item()


def start_child(work):
    """Its status is 0 if `work` returns something true."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)  # a deadlock must fail the test, and not hang it
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def command(*arguments, status=0):
    result = CliRunner().invoke(app, ["cache", *map(str, arguments), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout[result.stdout.index("{") : result.stdout.rindex("}") + 1])


def test_each_key_builds_once():
    assert builds(["a", "b"], ["a", "b"], ["ab"], ["a", "b"]) == 2


# ---- Damage


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"x", lambda data: bytes(len(data))]
)
def test_a_damaged_file_is_replaced(folder, damage):
    builds(["a"])
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert builds(["a"], ["a"]) == 1


def test_an_entry_under_anothers_name_is_not_served(folder):
    builds(["a"])
    (path,) = folder.iterdir()
    builds(["b"], binary=cache.Binary(b"other", ""))
    (other,) = set(folder.iterdir()) - {path}
    other.replace(path)
    assert builds(["a"]) == 1


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("nowhere", path)])
def test_something_else_in_an_entrys_place(folder, make):
    builds(["a"])
    (path,) = folder.iterdir()
    path.unlink()
    make(path)
    assert builds(["a"]) == 1
    assert list(folder.iterdir()) == [path]


def test_a_kill_in_mid_write(folder):
    def dies_writing():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        os.replace = os.unlink = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # where no signal is sent
        builds(["a"])

    assert status_of(start_child(dies_writing)) < 0
    (left,) = folder.iterdir()
    assert left.stat().st_size < len(BINARY.image)
    assert builds(["a"], ["a"]) == 1
    assert left.exists()  # for all that we know, its writer is still at work
    os.utime(left, (0, time.time() - 7200))
    builds(["b"])
    assert not left.exists()


# ---- Folders that take nothing


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert builds(["a"], ["a"]) == 2
    assert str(folder) in command("warm", status=1)["error"]


def test_a_full_disk_leaves_nothing_behind(folder):
    def fills_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        return builds(["a"], ["a"]) == 2

    assert status_of(start_child(fills_up)) == 0
    assert list(folder.iterdir()) == []


def test_a_read_only_folder_serves_what_it_has(monkeypatch):
    """As in an image that root warmed. Root can write anywhere, so it reads as another user."""

    def reads():
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        return (builds(["a"]), builds(["b"], ["b"])) == (0, 2)

    with tempfile.TemporaryDirectory(dir="/tmp") as reachable:
        monkeypatch.setenv("PORTAKERN_CACHE", reachable)
        builds(["a"])
        subprocess.run(["chmod", "-R", "a+rX,a-w", reachable], check=True)
        assert status_of(start_child(reads)) == 0


def test_a_cached_kernel_needs_no_temporary_folder(tmp_path, monkeypatch):
    filled(pk.Kernel(FILL, "fill", {"VALUE": 1}))
    pk.Kernel(FILL, "fill", {"VALUE": 101}).build("host")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(pk.ToolchainError, match="TMPDIR has room"):
        filled(pk.Kernel(FILL, "fill", {"VALUE": 102}))
    if not hasattr(os, "memfd_create"):
        pytest.skip("this Python cannot make files in memory")
    assert filled(pk.Kernel(FILL, "fill", {"VALUE": 101})) == 101


def test_kernels_load_where_files_in_memory_are_forbidden(monkeypatch):
    def forbidden(_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "memfd_create", forbidden, raising=False)
    monkeypatch.setattr(shared_objects, "load", shared_objects.load.__wrapped__)
    assert [filled(pk.Kernel(FILL, "fill", {"VALUE": value})) for value in (3, 4)] == [3, 4]


# ---- Other users


def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        builds(["a"])
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


OPENINGS = [
    pytest.param(lambda path: path.chmod(0o770), id="group"),
    pytest.param(lambda path: path.chmod(0o1707), id="everyone"),
    pytest.param(lambda path: os.chown(path, NOBODY, NOBODY), id="owner", marks=needs_root),
]


@pytest.mark.parametrize("open_up", OPENINGS)
def test_a_folder_that_others_can_write_is_left_alone(folder, open_up):
    builds(["a"])
    open_up(folder)
    with pytest.warns(UserWarning, match="another user can write to it"):
        assert builds(["a"], ["b"]) == 2
    assert len(list(folder.iterdir())) == 1
    for action in ("info", "clear", "warm"):
        assert "chmod go-w" in command(action, status=1)["error"]


@pytest.mark.parametrize("open_up", OPENINGS)
def test_an_entry_that_others_can_write_is_replaced(folder, open_up):
    builds(["a"])
    open_up(next(folder.iterdir()))
    assert builds(["a"], ["a"]) == 1


@pytest.mark.parametrize("name", ["host", "sm_80", "gfx942"])
def test_headers_never_come_from_the_working_folder(name, tmp_path, monkeypatch):
    compiler = require(lambda: compilers.offline(targets.find(name)))
    (tmp_path / "portakern.h").write_text("#error this is not the package's")
    monkeypatch.chdir(tmp_path)
    assert pk.Kernel('#include "portakern.h"\n' + FILL, "fill", {"VALUE": 1}).build(name, compiler).image


# ---- The limit


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "1")
    third = cache.Binary(bytes(340_000), "")
    for key in "abc":
        builds([key], binary=third)
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    (folder / "notes.pkbin").write_bytes(bytes(2**21))
    assert builds(["a"], ["d"], binary=third) == 1
    assert cache.usage().bytes <= 2**20
    assert (builds(["a"], ["c"], ["d"], binary=third), builds(["b"], binary=third)) == (0, 1)
    assert builds(["e"], ["e"], binary=cache.Binary(bytes(2**20), "")) == 2
    assert cache.usage().entries == 3
    assert (folder / "notes.pkbin").exists()


def test_a_wrong_limit_is_told(monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="PORTAKERN_CACHE_MIB must be a whole number of MiB, got '1G'"):
        builds(["a"])


# ---- Changed inputs


@pytest.fixture
def own_header(tmp_path, monkeypatch):
    """One more of the package's headers."""
    (tmp_path / "headers").mkdir()
    monkeypatch.setattr(sources, "INCLUDE_DIRS", (*sources.INCLUDE_DIRS, tmp_path / "headers"))
    yield tmp_path / "headers" / "value.h"
    sources.header_digest.cache_clear()


def test_a_changed_header_never_reuses_a_binary(own_header):
    def value_with(number, restarts=True, comment=""):
        own_header.write_text(f"#define VALUE {number}")
        if restarts:
            sources.header_digest.cache_clear()
        return filled(pk.Kernel(f'#include "value.h"\n{FILL}{comment}', "fill"))

    assert [value_with(1), value_with(2)] == [1, 2]
    # An upgrade under a running process must not leave the new code under the old key.
    assert [value_with(3, restarts=False, comment="//"), value_with(2, comment="//")] == [3, 2]


def test_a_users_changed_header_never_reuses_a_binary(tmp_path):
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner.h"')
    for number in (1, 2):
        (tmp_path / "inner.h").write_text(f'#include "outer.h"\n#define VALUE {number}')
        assert filled(pk.Kernel(f'#include "{tmp_path}/outer.h"\n{FILL}', "fill")) == number


def wrapper(path, line):
    """A compiler that runs a line of shell first, and tells the real one's version."""
    real = " ".join(cxx.find()._command)
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] || {{ {line}; }}\nexec {real} "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_a_changed_compiler_with_the_same_version_never_reuses_a_binary(tmp_path):
    identities, images = set(), set()
    for value in (1, 2):
        compiler = cxx.Cxx([wrapper(tmp_path / "c++", f'set -- "$@" -DVALUE={value}')])
        identities.add(compiler.identity)
        images.add(pk.Kernel(FILL, "fill").build("host", compiler).image)
    assert (len(identities), len(images)) == (1, 2)


@pytest.mark.parametrize("name", ["sm_80", "gfx942"])
def test_gpu_compilers_are_known_by_their_files(name):
    assert require(lambda: compilers.offline(targets.find(name))).fingerprint not in ("", fingerprints.of_programs())


# ---- Many at once


def test_eight_processes_compile_at_once(folder):
    filled(pk.Kernel(FILL, "fill", {"VALUE": 1}))  # so that they all start on the same kernel
    children = [start_child(lambda: filled(pk.Kernel(FILL, "fill", {"VALUE": 8})) == 8) for _ in range(8)]
    assert list(map(status_of, children)) == [0] * 8
    assert {path.suffix for path in folder.iterdir()} == {cache.SUFFIX}


def test_eight_threads_compile_once(monkeypatch):
    filled(pk.Kernel(FILL, "fill", {"VALUE": 1}))
    kernel, compile_, compiled = pk.Kernel(FILL, "fill", {"VALUE": 9}), cxx.Cxx.compile, []
    monkeypatch.setattr(cxx.Cxx, "compile", lambda *args: compiled.append(1) or compile_(*args))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(filled, [kernel] * 8)) == [9] * 8
    assert len(compiled) == 1


def planned(*values):
    plan = Plan(dispatch.site_of(torch.device("cpu")), [])
    outs = [plan.empty([1], torch.int32) for _ in values]
    for out, value in zip(outs, values, strict=True):
        plan.launch(pk.Kernel(NAMED_FILL, "fill", {"VALUE": value}), out=out, grid=1)
    return [out.item() for out in plan.finished(outs)()]


def test_the_kernels_of_a_plan_compile_side_by_side_and_once(monkeypatch):
    planned(1)
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "0")  # so no kernel is handed over by way of the disk
    compile_, all_compiling = cxx.Cxx.compile, threading.Barrier(3, timeout=30)
    monkeypatch.setattr(cxx.Cxx, "compile", lambda *args: (all_compiling.wait(), compile_(*args))[1])
    assert planned(2, 3, 4) == [2, 3, 4]


def test_a_later_kernel_of_a_plan_raises_in_the_callers_thread():
    with pytest.raises(pk.CompileError, match="undeclared_name"):
        planned(1, "undeclared_name")


def test_a_plan_needs_no_new_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert planned(5, 6) == [5, 6]


def test_processes_and_threads_write_evict_and_clear_at_once(monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "1")

    def churn(start):
        for n in range(start, start + 60):
            builds([str(n % 7)], binary=cache.Binary(bytes([n % 7]) * 300_000, str(n % 7)))
            if n % 25 == 0:
                cache.clear()
        return True

    def in_threads():
        with ThreadPoolExecutor(3) as pool:
            return all(pool.map(churn, range(3)))

    assert list(map(status_of, [start_child(in_threads) for _ in range(4)])) == [0] * 4


def test_a_fork_while_another_thread_compiles(monkeypatch):
    filled(pk.Kernel(FILL, "fill", {"VALUE": 1}))
    kernel, compile_, parent = pk.Kernel(FILL, "fill", {"VALUE": 7}), cxx.Cxx.compile, os.getpid()
    compiling, forked = threading.Event(), threading.Event()

    def held_up(*args):
        if os.getpid() == parent:
            compiling.set()
            forked.wait()
        return compile_(*args)

    monkeypatch.setattr(cxx.Cxx, "compile", held_up)
    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(filled, kernel)
        compiling.wait()
        child = start_child(lambda: filled(kernel) == 7)
        forked.set()
        assert (in_thread.result(), status_of(child)) == (7, 0)


# ---- The command


def test_info_and_clear(folder):
    assert command("info") == {"folder": str(folder), "entries": 0, "bytes": 0, "limit_bytes": 2**30}
    assert command("clear")["removed"] == {"entries": 0, "bytes": 0}
    assert not folder.exists()

    builds(["a"], ["b"])
    size = sum(path.stat().st_size for path in folder.iterdir())
    theirs = {folder / name for name in ("notes.txt", "model.pkbin", "video.part")}
    for path in theirs:
        path.write_text("not ours")
    inner = folder / ("a" * 40 + cache.SUFFIX)
    shutil.copytree(folder, inner)
    assert (command("info")["entries"], command("info")["bytes"]) == (2, size)
    assert "2 entries" in CliRunner().invoke(app, ["cache", "info"]).stdout
    assert command("clear")["removed"] == {"entries": 2, "bytes": size}
    assert set(folder.iterdir()) == {*theirs, inner}
    assert len(list(inner.iterdir())) == 5


SCRIPT = """
import sys, torch, portakern as pk
a = torch.full((3, 16, 16), 0.5, requires_grad=True)
x = pk.chunked_inverse(a)
x.sum().backward()
print("the entry is", x[0, 1, 0].item())
sys.exit(0)
"""


@pytest.mark.slow
def test_a_warmed_image_runs_without_compiling(tmp_path):
    def python(*arguments):
        environment = {**os.environ, "CXX": compiler, "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)

    compiler = wrapper(tmp_path / "c++", f"[ ! -e '{tmp_path}/deployed' ] || exit 1")
    (tmp_path / "model.py").write_text(SCRIPT)
    (build,) = json.loads(python("-m", "portakern", "cache", "warm", tmp_path / "model.py", "--json").stdout)["targets"]
    assert (build["target"], build["kernels"]) == ("host", 2)
    (tmp_path / "deployed").touch()
    assert python(tmp_path / "model.py").stdout == "the entry is -0.5\n"


@pytest.mark.parametrize("name", ["sm_90a", "gfx942"])
def test_warming_for_a_gpu_that_is_not_here(name, monkeypatch):
    target = targets.for_nvidia_gpu(9, 0, 232448) if name == "sm_90a" else targets.for_amd_gpu("gfx942:xnack-", 64)
    compiler = require(lambda: compilers.native(target))
    assert command("warm", RECORD, "--target", name)["targets"][0]["kernels"] == 3 + (name == "gfx942")  # its self-test
    monkeypatch.setattr(type(compiler), "compile", lambda *_: pytest.fail("it compiled"))
    (forward, _), (backward, _) = family.kernels_of(inverse_family._both_passes(16), family.Gpu(target))
    assert forward.build(target, compiler).image and backward.build(target, compiler).image


@pytest.mark.slow
def test_the_usual_calls_are_warmed_with_the_lowerings_that_they_choose(monkeypatch):
    """On Hopper, decode from a short cache does without the copy engine, and the calls after it do not."""
    compiler = require(lambda: compilers.native(targets.find("sm_90a")))
    for name, value in {"HALVES": [torch.bfloat16], "_HEADS": [(12, 12, 64)], "LENGTHS": [16, 4096]}.items():
        monkeypatch.setattr(attention_family, name, value)
    command("warm", "--op", "attention", "--target", "sm_90a", "--multiprocessors", 132)
    monkeypatch.setattr(type(compiler), "compile", lambda *_: pytest.fail("it compiled"))
    with settings.override(device=warming.like_absent(targets.find("sm_90a"), 132)):
        for length in attention_family.LENGTHS:
            x = torch.zeros(1, length, 12, 64, dtype=torch.bfloat16, requires_grad=True)
            pk.attention(x[:, :1].detach(), x.detach(), x.detach().clone(), causal=True)
            pk.attention(x, x.clone(), x.clone(), causal=True).backward(x.detach())


@pytest.mark.parametrize(("N", "K"), [(1024, 4096), (4096, 14336), (576, 8960)])
def test_warming_a_layer_for_some_rows_covers_all_in_their_range(N, K):
    def kernels(M):
        return tuple(family.kernels_of(int8_family._exact(M, N, K), family.Gpu(targets.find("sm_90a"), 132)))

    for low, high in itertools.pairwise((0, 16, 32, *range(64, 1025, 64))):
        assert {kernels(M) for M in range(low + 1, high + 1)} == {kernels(high)}


def test_warming_says_when_kernels_were_not_kept(monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "0")
    assert "did not keep 3 of the kernels" in command("warm", RECORD, status=1)["error"]


@pytest.mark.parametrize("arguments", [["--target", "voodoo"], ["--target", "host"], [__file__, "--op", "int8"]])
def test_wrong_usage_of_warm(arguments):
    assert command("warm", *arguments, status=2)["error"]
