"""Hugging Face Transformers: `register()`, then `attn_implementation="portakern"` or `Int8Config()`.

Also `load_gguf` and `fuse_loss`.
"""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any

import torch

from portakern.integrations.transformers import saving
from portakern.nn import conversion, selection

NAME = "portakern"
# What a model is switched to for continuous batching: by Transformers up to 5.18, and by `ContinuousBatching`.
PAGED_NAMES = (f"paged|{NAME}", f"{NAME}_paged")


def register() -> None:
    """Adds our attention, its mask builder, the gated delta rule and the quantiser. It may be called more than once."""
    _quantizer()
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface

    from portakern.integrations.transformers import attention, linear_attention, masks, paged

    AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, masks.build)
    linear_attention.register()
    if paged.IS_SUPPORTED:
        for name in PAGED_NAMES:
            AttentionInterface.register(name, attention.attend_in_batching)


def load_gguf(
    path: str | os.PathLike[str], *, device: Any = None, dtype: torch.dtype | None = None, tokenizer: bool = True
) -> tuple[Any, Any]:
    """A model with our attention and packed weights, and its tokeniser or None. docs/gguf.md has the details.

    Args:
        path: a GGUF file, or any part of a split one.
        dtype: of the activations and the float tensors. By default it is that of the file's float weights. If there
            are none, it is bf16 on a GPU and fp32 on the CPU.
        tokenizer: False leaves it out.
    """
    register()
    from portakern.integrations.transformers import gguf_model

    model, loaded = gguf_model.load(path, device, dtype, tokenizer)
    _make_saveable(model, selection.Options.checked(None, True, None, None))
    return model, loaded


def fuse_loss(model: Any) -> Any:
    """In training mode, `labels=` then gives the same loss by `pk.linear_cross_entropy`, and `logits=None`.

    It changes the model in place, and returns it. A model whose loss it cannot match raises ValueError.
    """
    _check_release()
    from portakern.integrations.transformers import fused_loss

    fused_loss.fuse(model)
    return model


def _check_release() -> None:
    try:
        import transformers
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError("this needs Transformers: install portakern with its `transformers` extra") from error
    if "q_offset" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError(
            f"Transformers {transformers.__version__} has older interfaces: "
            "install portakern with its `transformers` extra to get a release that fits"
        )


def _quantizer() -> Any:
    _check_release()
    from portakern.integrations.transformers import quantizer

    return quantizer


def __getattr__(name: str) -> Any:
    """These have base classes of Transformers', which `import portakern` must not import."""
    if name == "Int8Config":
        return _quantizer().Int8Config
    if name == "Int8Cache":
        _check_release()
        from portakern.integrations.transformers import int8_cache

        return int8_cache.Int8Cache
    if name == "ContinuousBatching":
        _check_release()
        from portakern.integrations.transformers import batching

        return batching.ContinuousBatching
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_ours(model: Any) -> bool:
    """Whether a Transformers model's config names our quantiser."""
    config = getattr(model.config, "quantization_config", None)
    return config is not None and dict(config).get("quant_method") == NAME


def _make_saveable(module: torch.nn.Module, options: selection.Options) -> None:
    for model in filter(saving.has_int8, saving.outermost(module)):
        if getattr(model.config, "quantization_config", None) is None or is_ours(model):
            with contextlib.suppress(ImportError):  # an older Transformers runs the model, and refuses to load it
                model.config.quantization_config = _quantizer().Int8Config(**vars(options))
        if is_ours(model):
            saving.update(model)


conversion.listeners.append(_make_saveable)
