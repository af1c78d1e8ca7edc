"""The compile cache never makes a call fail, and never serves the wrong bytes."""

import errno
import os
import subprocess
import sys

import pytest

from portakern import cache

BINARY = cache.Binary(b"\x7fELF" + bytes(100), "a log")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def builds(*keys):
    built = []
    for key in keys:
        assert cache.get_or_build(key, lambda: built.append(1) or BINARY) == BINARY
    return len(built)


def test_each_key_builds_once():
    assert builds(["a", "b"], ["a", "b"], ["ab"], ["a", "b"]) == 2


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"x"])
def test_a_damaged_file_is_replaced(folder, damage):
    builds(["a"])
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert builds(["a"], ["a"]) == 1


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert builds(["a"], ["a"]) == 2


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert builds(["a"]) == 1
    assert list(folder.iterdir()) == []


def test_eight_processes_compile_at_once(folder):
    program = "import torch, portakern as pk; assert pk.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]"
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert {path.suffix for path in folder.iterdir()} == {cache.SUFFIX}
