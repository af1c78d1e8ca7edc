"""`portakern quality`."""

import pytest
import torch

from portakern import quality


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = "naïve café\n第二行\n"
    (tmp_path / "text").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert quality.read_text(tmp_path / "text") == text


def test_quality_ranks_the_modes():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=1, initializer_range=0.2)
    row, fine = quality.measure(
        transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (65,)), ["row", "15bit"], 32
    )
    assert 0 < fine.kl_divergence < row.kl_divergence < 0.01
    assert row.perplexity == pytest.approx(row.unquantised_perplexity, rel=0.05)
