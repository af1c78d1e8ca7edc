"""Models whose linear layers, embedding and experts are packed: copying, saving and loading them."""

import copy

import pytest
import torch
from quantized import IDS, distance, logits, mixture, pack, reloaded, tiny

import portakern as pk

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

MODELS = {
    "tied and scaled": lambda: tiny("gemma2", head_dim=32),
    "untied mixture": lambda: mixture("gpt_oss"),
}


def shares_its_head(model):
    head, table = model.lm_head.int8_weight, model.model.embed_tokens.int8_weight
    return (head.values.data_ptr(), head.scales.data_ptr()) == (table.values.data_ptr(), table.scales.data_ptr())


@pytest.mark.parametrize("name", MODELS)
def test_every_copy_gives_the_same_logits(name, device, tmp_path):
    model = pack(MODELS[name]()).to(device)
    truth, is_tied = logits(model), model.config.tie_word_embeddings
    loaded = reloaded(model, tmp_path / "a").to(device)
    filled = pack(MODELS[name]()).to("meta").to_empty(device=device)
    filled.model.rotary_emb = model.model.rotary_emb  # its buffers are in no state dict
    filled.load_state_dict(model.state_dict())
    for other in (model, loaded, reloaded(loaded, tmp_path / "b").to(device), copy.deepcopy(loaded), filled):
        assert shares_its_head(other) == is_tied
        other.tie_weights()
        assert torch.equal(logits(other), truth)

    stored = {key: x for file in (tmp_path / "a").glob("*.safetensors") for key, x in files.load_file(file).items()}
    assert ("lm_head.weight_values" in stored, "lm_head.weight_scales" in stored) == (not is_tied, not is_tied)
    assert {stored[key][0].item() for key in stored if key.endswith("weight_format")} == {2}
    halved = reloaded(model, tmp_path / "c", dtype=torch.bfloat16)
    assert halved.model.embed_tokens(IDS).dtype == halved.lm_head.weight.dtype == torch.bfloat16
    assert distance(logits(loaded.dequantize()), truth) < 1e-5


def test_only_what_format_1_cannot_express_has_format_2():
    model = pk.quantize_model(mixture())
    model.model.embed_tokens = pk.nn.Int8Embedding(pk.quantize(model.model.embed_tokens.weight, rotate=True))
    versions = {key.split(".")[-2]: x[0].item() for key, x in model.state_dict().items() if key.endswith("_format")}
    linears = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), 1)
    assert versions == {**linears, "embed_tokens": 2, "int8_gate_up": 2, "int8_down": 2}


def test_a_checkpoint_that_lacks_one_of_the_experts_weights_is_refused(tmp_path):
    pack(mixture()).save_pretrained(tmp_path)
    state = files.load_file(tmp_path / "model.safetensors")
    files.save_file({key: x for key, x in state.items() if "int8_up" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"mlp\.experts: these experts need down, with gate_up or both gate and up"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pipeline(device, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model, greedy = pack(mixture(tie_word_embeddings=True)).to(device), {"max_new_tokens": 3, "do_sample": False}
    model.save_pretrained(tmp_path)
    generate = transformers.pipeline("text-generation", str(tmp_path), tokenizer=tokenizer, device=device)
    (answer,) = generate("3 1 4", return_tensors=True, **greedy)
    assert answer["generated_token_ids"] == model.generate(IDS[:1, :3].to(device), **greedy)[0].tolist()
    assert shares_its_head(generate.model)
