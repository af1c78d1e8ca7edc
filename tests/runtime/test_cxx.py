"""The shortcuts that g++ takes after its first few kernels change nothing but the time."""

import shutil
import tempfile

import pytest

import portakern as pk
from portakern.runtime import sources
from portakern.runtime.compilers import cxx, programs

FILL = "struct Args { int* out; }; PK_KERNEL(fill, Args, pk::NoShared, 1, 1) { *args.out = VALUE; }"


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PORTAKERN_CACHE_MIB", "0")
    monkeypatch.setattr(cxx, "_BUILDS_BEFORE_PRECOMPILING", 1)
    compiler = cxx.Cxx(cxx.find()._command)
    if not compiler._is_recent_gcc:
        pytest.skip("only g++ takes them")
    return compiler


@pytest.fixture
def runs(monkeypatch):
    """Of each run that builds a kernel: whether it took the shortcuts, and whether it succeeded."""
    noted, run = [], programs.run

    def noting(command, *args):
        done = run(command, *args)
        if "c++-header" not in command:
            noted.append(("-include" in command, done.status == 0))
        return done

    monkeypatch.setattr(programs, "run", noting)
    return noted


def image(compiler, value, start=""):
    return pk.Kernel(start + FILL, "fill", {"VALUE": value}).build("gfx942", compiler).image


def test_they_succeed_and_leave_no_files(compiler, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(3):
        image(compiler, "__popc(*args.out) + sinf(*args.out)", "#include <portakern.h>\n")
    assert runs == [(False, True), (True, True), (True, True)]
    assert not list(tmp_path.glob("portakern-*"))


def test_a_kernel_may_still_use_the_standard_library(compiler, runs):
    for _ in range(2):
        assert b"libstdc++" in image(compiler, '(std::cout << "here", 1)', "#include <iostream>\n")
    assert runs == [(False, True), (True, False), (False, True)]


def test_an_error_reads_the_same(compiler):
    messages = set()
    for _ in range(2):
        with pytest.raises(pk.CompileError, match="bit_cast needs types of one size") as caught:
            image(compiler, "pk::bit_cast<int>(1.0)")
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_header_that_changes_is_never_taken_for_the_old_one(compiler, tmp_path, monkeypatch, request):
    copies = tuple(shutil.copytree(folder, tmp_path / folder.name) for folder in sources.INCLUDE_DIRS)
    monkeypatch.setattr(sources, "INCLUDE_DIRS", copies)
    request.addfinalizer(sources.header_digest.cache_clear)
    header = copies[0] / "portakern.h"
    original = header.read_text()

    def sees(number, restarts=True):
        header.write_text(f"{original}\n#define VERSION version_{number}\n")
        if restarts:
            sources.header_digest.cache_clear()
        return f"version_{number}".encode() in image(compiler, 0, "int VERSION = 1;")

    assert [sees(1), sees(2, restarts=False), sees(1), sees(2)] == [True] * 4
