"""int8 weights from GGUF files."""

import runpy

import numpy
import pytest
import torch
from paths import ROOT

import portakern as pk
from portakern.nn import gguf_files

load = runpy.run_path(str(ROOT / "examples" / "load_gguf.py"))["load"]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def gguf_file(tmp_path):
    """A 6 x 256 matrix of each type. Random bytes under 60 are valid blocks whose fp16 scales are all finite."""
    gguf = pytest.importorskip("gguf")
    writer, random = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), numpy.random.default_rng(0)
    for name in (*gguf_files.TYPES, "IQ4_NL"):
        kind = gguf.GGMLQuantizationType[name]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        data = random.integers(60, size=(6, 256 // elements * size), dtype=numpy.uint8)
        if name in ("Q8_0", "Q4_0", "Q5_0"):
            data = gguf.quants.quantize(random.normal(size=(6, 256)) * (numpy.arange(256) >= 32), kind)
        writer.add_tensor(name if name in gguf_files.TYPES else "token_embd", data, raw_dtype=kind)
    finish(writer)
    return tmp_path / "model.gguf"


def test_every_gguf_type(gguf_file):
    from gguf.quants import dequantize

    layers = load(gguf_file, "cpu")
    *supported, unsupported = pk.read_gguf(gguf_file).tensors
    for tensor in supported:
        truth = torch.tensor(dequantize(tensor.data, tensor.tensor_type))
        step = 0 if tensor.name in ("Q8_0", "Q4_0", "Q5_0") else truth.view(6, -1, 32).abs().amax(-1, True) / 127
        assert ((layers[tensor.name].int8_weight.dequantize() - truth).view(6, -1, 32).abs() <= 0.501 * step).all()
    with pytest.raises(ValueError, match="'token_embd' has type IQ4_NL"):
        pk.from_gguf(unsupported)


@pytest.mark.parametrize(("keep", "message"), [(-100, "cut off: tensor 'token_embd'"), (60, "cannot be read as GGUF")])
def test_a_cut_off_gguf_file(gguf_file, keep, message):
    gguf_file.write_bytes(gguf_file.read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        pk.read_gguf(gguf_file)


def test_a_big_endian_file_is_refused(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("w", numpy.ones((2, 32), numpy.float16))
    finish(writer)
    with pytest.raises(ValueError, match="byte order is big-endian"):
        pk.read_gguf(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="byte order is big-endian"):
        pk.from_gguf(gguf.GGUFReader(tmp_path / "model.gguf").tensors[0])


@pytest.fixture
def parts(tmp_path):
    """Five matrices, each filled with its number, in three files."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"blk.{number}.weight", numpy.full((2, 32), number, numpy.float32))
    finish(writer)
    return sorted(tmp_path.iterdir())


def test_any_part_gives_the_whole_model(parts):
    for part in parts:
        reader = pk.read_gguf(part)
        assert [tensor.data.mean() for tensor in reader.tensors] == [0, 1, 2, 3, 4]
        assert "general.architecture" in reader.fields
    assert list(load(parts[0], "cpu")) == [f"blk.{number}" for number in range(5)]


def test_a_wrong_or_missing_part_is_named(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ValueError, match=r"00003-of-00003\.gguf is not part 3"):
        pk.read_gguf(parts[0])
    renamed = parts[1].rename(parts[1].with_name("model.gguf"))
    with pytest.raises(FileNotFoundError, match=r"missing: \S*model-00002-of-00003\.gguf$"):
        pk.read_gguf(parts[0])
    with pytest.raises(ValueError, match="is one of 3 parts"):
        pk.read_gguf(renamed)


@pytest.mark.parametrize("count", [1, 5, 300_000, 2**22, 2**40, 2**64 - 1])
@pytest.mark.parametrize("what", ["tensors", "keys", "numbers", "strings"])
def test_a_damaged_count_is_refused_before_it_is_parsed(what, count, tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_array("numbers", [7, 8, 9])
    writer.add_array("strings", ["a", "b", "c"])
    for name in "ab":
        writer.add_tensor(name, numpy.zeros((512, 512), numpy.float32))  # zeros pass for all kinds of values
    finish(writer)
    data = bytearray(path.read_bytes())
    place = {"tensors": 8, "keys": 16}.get(what) or data.index(what.encode()) + len(what) + 8
    data[place : place + 8] = count.to_bytes(8, "little")
    path.write_bytes(data)
    monkeypatch.delattr(gguf, "GGUFReader")
    with pytest.raises(ValueError, match="cannot be read as GGUF"):
        pk.read_gguf(path)
