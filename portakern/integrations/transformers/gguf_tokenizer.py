"""A tokeniser and a generation config from a GGUF file's metadata, which give llama.cpp's tokens.

The converters of Transformers 5.17 do not: they mix up a Llama's first and last token, split text in one way for all
its vocabularies, and take quadratic time to find SentencePiece's merges.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.tokenization_utils_base import generate_merges

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
# A file names one last token, and it is often not the one that ends a turn. llama.cpp also goes by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
# These take a word that is in the vocabulary whole, whatever the merges say, and start a text with their first token.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
_SAMPLING = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty",
}  # fmt: skip


def _keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    keys = _SENTENCEPIECE_DEFAULTS | keys if keys.get("model") == "llama" else keys
    # llama.cpp passes over an id that names no token. Converters write -1 for none.
    count = len(keys["tokens"]) if "tokens" in keys else 2**31
    return {key: value for key, value in keys.items() if not key.endswith("_token_id") or 0 <= value < count}


def _ends(keys: Mapping[str, Any]) -> list[int]:
    named = [keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys]
    return list(dict.fromkeys(named + [index for index, token in enumerate(keys.get("tokens", ())) if token in _ENDS]))


def token_ids(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """For a model's config."""
    keys = _keys(metadata)
    ends = _ends(keys)
    return {
        "bos_token_id": keys.get("bos_token_id"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": keys.get("padding_token_id"),
    }


def generation_config_of(metadata: Mapping[str, Any]) -> Any:
    """It samples if the file recommends how."""
    given = {name: metadata[key] for own, name in _SAMPLING.items() if (key := f"general.sampling.{own}") in metadata}
    penalty = {name: given.pop(name) for name in ["repetition_penalty"] if name in given}
    sampling = {"do_sample": True, **given} if given and given.get("temperature", 1) > 0 else {}
    return GenerationConfig(**token_ids(metadata), **sampling, **penalty)


def tokenizer_of(metadata: Mapping[str, Any], context_length: int) -> Any:
    """None if the file has none."""
    keys = _keys(metadata)
    if not keys.get("tokens") or keys.get("model") in ("none", "no_vocab"):
        return None
    tokens, types = keys["tokens"], keys.setdefault("token_type", [_NORMAL] * len(keys["tokens"]))
    if keys.get("model") not in ("llama", "gpt2"):
        raise _refusal(f"{_PREFIX}model must be 'llama' or 'gpt2', got {keys.get('model')!r}")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if keys["model"] == "llama":
        backend = _sentencepiece(keys, vocabulary)
    else:
        backend = _byte_level(keys, vocabulary, metadata["general.architecture"])

    roles = {role: keys[key] for role, name in _ROLES.items() if (key := f"{name}_token_id") in keys}
    special = {*roles.values(), *_ends(keys)}
    backend.add_tokens([
        AddedToken(token, normalized=False, special=kind != _USER_DEFINED or index in special)
        for index, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or index in special
    ])  # fmt: skip
    templates = {key[len(_TEMPLATE) + 1 :]: text for key, text in metadata.items() if key.startswith(f"{_TEMPLATE}.")}
    default = metadata.get(_TEMPLATE)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{role: tokens[index] for role, index in roles.items()},
        add_bos_token="bos_token" in roles and keys.get("add_bos_token", keys.get("pre") in _WHOLE_WORDS),
        add_eos_token="eos_token" in roles and keys.get("add_eos_token", False),
        chat_template=templates | {"default": default} if templates and default else templates or default,
        model_max_length=context_length,
        clean_up_tokenization_spaces=False,
    )


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{cause}: pass tokenizer=False, and load the original model's tokeniser")


def _sentencepiece(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> Any:
    """Of all neighbours that make a token together, the pair with the best score merges first."""
    if keys.get("remove_extra_whitespaces") or keys.get("precompiled_charsmap"):
        raise _refusal(f"{_PREFIX}remove_extra_whitespaces and precompiled_charsmap are not supported")
    tokens, scores = keys["tokens"], keys.get("scores") or [0.0] * len(keys["tokens"])
    merges = generate_merges(vocabulary, dict(zip(tokens, scores, strict=True)))
    unknown = tokens[keys["unknown_token_id"]] if "unknown_token_id" in keys else None
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    adds_space = keys.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    return backend


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int], architecture: str) -> Any:
    if "merges" not in keys:
        raise _refusal(f"it lacks {_PREFIX}merges")
    if (name := keys.get("pre", "default")) == "default":
        name = "qwen2" if architecture.startswith("qwen") else "gpt-2"
        logging.getLogger(__name__).warning("the file has no %spre, so text is split as for %s", _PREFIX, name)
    if name not in (known := _pre_tokenizers()):
        raise _refusal(f"{_PREFIX}pre must be one of {', '.join(known)}, got {name!r}")
    pairs = (merge.partition(" ")[::2] for merge in keys["merges"])
    merges = [pair for pair in pairs if all(token in vocabulary for token in (*pair, "".join(pair)))]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(known[name]), decoders.ByteLevel()
    return backend


def _pre_tokenizers() -> dict[str, list[Any]]:
    llama3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
    patterns = dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "smaug-bpe"), llama3)
    patterns |= dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PRETOKENIZE_REGEX)
    with contextlib.suppress(ImportError):  # older releases have no table
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

        patterns |= GGUF_PRE_TOKENIZER_SPLITS
        patterns["pixtral"] = patterns["tekken"]  # the table has Llama 3's, and llama.cpp this
    words, as_bytes = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=each) for each in (True, False))
    steps = {name: [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes] for name, pattern in patterns.items()}
    return steps | {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}
