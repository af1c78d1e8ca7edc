"""`portakern quality`."""

import gzip
import json

import pytest
import torch
from typer.testing import CliRunner

from portakern.tools import cli, quality

TEXT = b"The quick brown fox jumps over the dog.\n\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = "naïve café\n第二行\n"
    (tmp_path / "text").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert quality.read_tokens(tmp_path / "text", list, 99) == list(text)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT[:place] + b"\0" + TEXT[place:] for place in (0, 1, 2, 3, 20)),
        gzip.compress(TEXT, mtime=0),
        "café au lait".encode("latin-1"),
        TEXT.decode().encode("utf-16")[:-1],
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match="is not plain text"):
        quality.read_tokens(tmp_path / "text", list, 99)


@pytest.mark.parametrize("count", [16, 409, 410, 411, 5000])
def test_only_the_start_is_read(tmp_path, count):
    words, sizes = [f"wörd{number:05d}" for number in range(99_999)], []  # the first read ends inside word 410
    (tmp_path / "text").write_bytes(" ".join(words).encode() + b"\xff")
    tokens = quality.read_tokens(tmp_path / "text", lambda text: sizes.append(len(text)) or text.split(), count)
    assert tokens == words[:count]
    assert max(sizes) <= max(8192, 4 * 10 * count)


def test_quality_ranks_the_modes():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=1, initializer_range=0.2)
    model = transformers.GPT2LMHeadModel(config).eval()
    row, fine = quality.measure(model, quality.windows_of(torch.randint(50, (65,)), 32), ["row", "15bit"])
    assert 0 < fine.kl_divergence < row.kl_divergence < 0.01
    assert row.perplexity == pytest.approx(row.unquantised_perplexity, rel=0.05)


def test_a_gguf_file_has_llama_perplexitys_figure(tmp_path, monkeypatch):
    """From `llama-perplexity -c 32 --chunks 2`, b9222, with the same weights in F32 and an fp32 cache."""
    pytest.importorskip("transformers")
    from gguf_models import LETTERS, write

    monkeypatch.setattr(cli.common, "best_device", lambda: torch.device("cpu"))
    (tmp_path / "text").write_bytes(TEXT * 2)
    arguments = ["quality", str(write(tmp_path / "model", metadata=LETTERS)), str(tmp_path / "text"), "--json"]
    result = CliRunner().invoke(cli.app, [*arguments, "--tokens=64", "--window=32", "--context=16"])
    rows = {row["mode"]: row for row in json.loads(result.stdout)["modes"]}
    assert list(rows) == ["default", "decode", "float"]
    for key in ("perplexity", "unquantised_perplexity"):
        assert rows["float"][key] == pytest.approx(399.5847, rel=1e-5)
    assert rows["float"]["kl_divergence"] < 1e-9 and rows["decode"]["kl_divergence"] < 0.004

    write(tmp_path / "model")
    result = CliRunner().invoke(cli.app, arguments)
    assert result.exit_code == 2 and "has no tokeniser" in result.stdout
