"""int8 weights from GGUF files."""

import runpy
from pathlib import Path

import numpy
import pytest
import torch

import portakern as pk
from portakern.nn import gguf_files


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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf"


def test_every_gguf_type(gguf_file):
    from gguf.quants import dequantize

    layers = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "load_gguf.py"))["load"](gguf_file, "cpu")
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
