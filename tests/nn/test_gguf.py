"""Weights from GGUF files."""

import runpy

import numpy
import pytest
import torch
from gguf_models import finish, gguf
from paths import ROOT

import portakern as pk
from portakern.nn import gguf_files, gguf_weights
from portakern.weights import packing

load = runpy.run_path(str(ROOT / "examples" / "load_gguf.py"))["load"]

# Where each fp16 scale lies in a block of the file.
HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": (),
}  # fmt: skip


def random_blocks(name):
    """[2, 6, 512]. The rows' scales are ordinary, negative, subnormal, the least, the largest, and zero."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    random = numpy.random.default_rng(0)
    blocks = random.integers(256, size=(2, 6, 512 // elements, size), dtype=numpy.uint8)
    for place in HALVES[name]:
        scales = (
            random.uniform(0.9, 1, (*blocks.shape[:-1], 1)).T * numpy.array([0.01, -3, 2e-5, 6e-8, 65504, 0])[:, None]
        )
        blocks[..., place : place + 2] = numpy.ascontiguousarray(scales.T, numpy.float16).view(numpy.uint8)
    if name == "MXFP4":
        blocks[..., 0] = numpy.array([120, 130, 1, 0, 252, 0])[:, None]
    blocks[1, 5] = 0
    return blocks.reshape(2, 6, -1)


def tensor_of(folder, data, name):
    writer = gguf.GGUFWriter(path := folder / f"{name}-{data.size}.gguf", "llama")
    writer.add_tensor("w", data, raw_dtype=gguf.GGMLQuantizationType[name])
    finish(writer)
    return pk.read_gguf(path).tensors[0]


def truth_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("name", packing.TYPES)
def test_a_packed_weight_is_the_files(name, tmp_path, device):
    blocks = random_blocks(name)
    for data in (blocks, blocks[0], blocks[0, :4]):
        tensor = tensor_of(tmp_path, data, name)
        weight, truth = pk.from_gguf(tensor, device=device), truth_of(tensor)
        assert isinstance(weight, pk.PackedWeight) and (weight.shape, weight.nbytes) == (truth.shape, tensor.n_bytes)
        assert weight.is_wide == bool(truth.abs().max() > 65504)
        # A block's offset may cancel its products, which are rounded first.
        assert ((weight.dequantize().cpu() - truth).abs() <= 2**-23 * truth.abs().amax(-1, True)).all()


def test_slabs_do_not_change_a_weight(monkeypatch):
    data = random_blocks("Q5_K")
    whole, in_slabs = gguf_weights.packed(data, "Q5_K"), gguf_weights.packed(data, "Q5_K", slab_elements=5 * 512)
    assert (
        torch.equal(whole.values, in_slabs.values) and torch.equal(whole.scales, in_slabs.scales) and in_slabs.is_wide
    )
    monkeypatch.setattr(gguf_weights, "SLAB_ELEMENTS", 5 * 512)
    truth = gguf.dequantize(data, gguf.GGMLQuantizationType.Q5_K)
    assert numpy.array_equal(gguf_weights.decoded(data, "Q5_K", torch.float32), truth)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "F16", "BF16", "F32"])
def test_conversion_to_int8(name, tmp_path):
    floats = numpy.random.default_rng(0).normal(size=(6, 256)).astype(numpy.float32) * (numpy.arange(256) >= 32)
    tensor = tensor_of(tmp_path, gguf.quantize(floats.astype(numpy.float32), gguf.GGMLQuantizationType[name]), name)
    weight, truth = pk.from_gguf(tensor, **({"block": 32} if name in packing.TYPES else {})), truth_of(tensor)
    assert isinstance(weight, pk.Int8Weight) and weight.block == 32
    step = 0 if name.endswith("_0") else truth.view(6, -1, 32).abs().amax(-1, True) / 127
    assert ((weight.dequantize() - truth).view(6, -1, 32).abs() <= 0.501 * step).all()
    if name == "Q8_0":
        rotated = pk.from_gguf(tensor, block=None, rotate=True)
        assert rotated.rotated and rotated.block is None and (rotated.dequantize() - truth).norm() < 0.01 * truth.norm()


def test_another_type_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="'w' has type IQ2_XXS"):
        pk.from_gguf(tensor_of(tmp_path, numpy.zeros((2, 66), numpy.uint8), "IQ2_XXS"))


@pytest.fixture
def gguf_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for kind, value in {"UINT8": 200, "INT16": -2, "UINT64": 2**63, "INT64": -(2**40), "FLOAT64": 0.1}.items():
        writer.add_key_value(kind, value, gguf.GGUFValueType[kind])
    for key, value in {"texts": ["", "naïve"], "numbers": [0.5, 0.1], "flags": [True, False], "ids": [-1]}.items():
        writer.add_array(key, value)
    writer.add_custom_alignment(64)
    writer.add_tensor("w", random_blocks("Q6_K"), raw_dtype=gguf.GGMLQuantizationType.Q6_K)
    writer.add_tensor("token_embd", numpy.arange(256, dtype=numpy.float16))
    finish(writer)
    return tmp_path / "model.gguf"


def test_the_header_reads_as_with_the_gguf_package(gguf_file):
    reader, ours = gguf.GGUFReader(gguf_file), gguf_files.contents(gguf_file)
    assert ours.metadata == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    for theirs, (name, stored) in zip(reader.tensors, ours.tensors.items(), strict=True):
        assert (name, stored.kind, stored.shape) == (theirs.name, theirs.tensor_type.name, tuple(theirs.shape[::-1]))
        assert stored.rows.tobytes() == theirs.data.tobytes()


@pytest.mark.parametrize(("keep", "message"), [(-100, "cut off: tensor 'token_embd'"), (60, "cannot be read as GGUF")])
def test_a_cut_off_gguf_file(gguf_file, keep, message):
    gguf_file.write_bytes(gguf_file.read_bytes()[:keep])
    with pytest.raises(ValueError, match=message):
        pk.read_gguf(gguf_file)


def test_a_big_endian_file_is_refused(tmp_path):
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
