"""`load_gguf`: the tokeniser and the generation config. The tokens are those of llama.cpp b9222's `llama-tokenize`."""

import numpy
import pytest
import torch
from gguf_models import WIDTH, write

from portakern.integrations import transformers as hf

transformers = pytest.importorskip("transformers")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
SPECIAL = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<end_of_turn>": CONTROL, "<think>": USER_DEFINED}
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}<end_of_turn>{% endfor %}"


def vocabulary(model, types, **keys):
    keys = {"model": model, "tokens": list(types), "token_type": list(types.values()), **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece(**keys):
    """The piece "bc" comes after "ab", and has the better score."""
    scores = {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁": -4.0, "a": -5.0, "b": -6.0, "c": -7.0}
    types = SPECIAL | {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys(scores, NORMAL)
    types["  "] = USER_DEFINED  # as Gemma's runs of spaces are
    return vocabulary("llama", types, scores=[scores.get(token, 0.0) for token in types], **keys)


def byte_level(pre, **keys):
    """No merge makes "abc"."""
    from tokenizers.pre_tokenizers import ByteLevel

    merges = ["1 2", "12 3", "123 4", "a b", "Ġ ab", "( ab"]
    words = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges), "abc"]
    types = SPECIAL | dict.fromkeys(words, NORMAL)
    return vocabulary("gpt2", types, merges=merges, pre=pre, bos_token_id=1, eos_token_id=2, **keys)


def file_with(folder, metadata):
    table = numpy.zeros((len(metadata["tokenizer.ggml.tokens"]), WIDTH), numpy.float32)
    options = {"keys": {"vocab_size": None}, "kinds": {"": "F32"}, "tensors": {"token_embd.weight": table}}
    return write(folder / "model.gguf", metadata=metadata, **options)


PIECES, BYTES = "abc  abé<think>a<end_of_turn>", "abc ab(ab1234<think>é<end_of_turn>"
CASES = {
    "llama 2": (lambda: sentencepiece(), PIECES),
    "gemma": (lambda: sentencepiece(add_space_prefix=False), PIECES),
    "llama 3": (lambda: byte_level("llama-bpe"), BYTES),
    "qwen2": (lambda: byte_level("qwen2"), BYTES),
    "smollm": (lambda: byte_level("smollm"), BYTES),
    "gpt-2": (lambda: byte_level("gpt-2", add_bos_token=True, add_eos_token=True), BYTES),
}
LLAMA_CPP = {
    "llama 2": "<s> ▁a bc    ▁a b <0xC3> <0xA9> <think> ▁a <end_of_turn>",
    "gemma": "<s> a bc    ab <0xC3> <0xA9> <think> a <end_of_turn>",
    "llama 3": "<s> abc Ġab (ab 123 4 <think> Ã © <end_of_turn>",
    "qwen2": "ab c Ġab (ab 1 2 3 4 <think> Ã © <end_of_turn>",
    "smollm": "ab c Ġab ( ab 1 2 3 4 <think> Ã © <end_of_turn>",
    "gpt-2": "<s> ab c Ġab ( ab 1234 <think> Ã © <end_of_turn> </s>",
}


@pytest.mark.parametrize("name", CASES)
def test_tokens_are_llama_cpps(name, tmp_path):
    metadata, text = CASES[name]
    model, tokenizer = hf.load_gguf(file_with(tmp_path, metadata()))
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        ids = each(text).input_ids
        assert " ".join(each.convert_ids_to_tokens(ids)) == LLAMA_CPP[name]
        assert len(each) == model.config.vocab_size and (each.bos_token, each.eos_token) == ("<s>", "</s>")
        shown = each.decode(ids, skip_special_tokens=True)
        assert shown == ("abc   abé<think> a" if name == "llama 2" else text.removesuffix("<end_of_turn>"))


def test_a_chat_ends_with_its_turn(tmp_path):
    metadata = sentencepiece(padding_token_id=-1) | {"tokenizer.chat_template": TEMPLATE}
    model, tokenizer = hf.load_gguf(file_with(tmp_path, metadata | {"tokenizer.chat_template.tool_use": "tools"}))
    model.set_attn_implementation("eager")
    chat, answer = [{"role": "user", "content": "abc"}], iter(tokenizer.convert_tokens_to_ids(["b", "<end_of_turn>"]))
    assert tokenizer.apply_chat_template(chat, return_dict=False) == tokenizer("abc<end_of_turn>").input_ids
    assert tokenizer.apply_chat_template(chat, chat_template="tool_use", tokenize=False) == "tools"
    model.lm_head.register_forward_hook(lambda *given: given[2].index_fill(-1, torch.tensor(next(answer)), 99))
    generate = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    assert generate(chat, do_sample=False)[0]["generated_text"][-1] == {"role": "assistant", "content": "b"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": 0.5, "top_k": 20}, {"do_sample": True, "temperature": 0.5, "top_k": 20}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_the_files_way_of_sampling(keys, expected, tmp_path):
    metadata = sentencepiece(eot_token_id=9) | {f"general.sampling.{key}": value for key, value in keys.items()}
    given = hf.load_gguf(file_with(tmp_path, metadata))[0].generation_config.to_diff_dict()
    del given["transformers_version"]
    assert given == {"bos_token_id": 1, "eos_token_id": [2, 9, 3], **expected}


@pytest.mark.parametrize(("key", "value"), [("pre", "viking"), ("model", "rwkv")])
def test_another_tokeniser_is_refused_by_name(key, value, tmp_path):
    path = file_with(tmp_path, byte_level("qwen2") | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(ValueError, match=f"tokenizer.ggml.{key} must be .* got '{value}': pass tokenizer=False"):
        hf.load_gguf(path)
    assert hf.load_gguf(path, tokenizer=False)[1] is None
