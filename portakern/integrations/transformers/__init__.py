"""Hugging Face Transformers: `register()`, then `attn_implementation="portakern"`."""

from __future__ import annotations

import inspect

NAME = "portakern"


def register() -> None:
    """Adds the attention function and its mask builder to Transformers. It may be called more than once."""
    try:
        import transformers
        from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
    except ImportError as error:
        raise ImportError("this needs Transformers: install portakern with its `transformers` extra") from error
    if "q_offset" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError(
            f"Transformers {transformers.__version__} builds masks through an older interface: "
            "install portakern with its `transformers` extra to get a release that fits"
        )
    from portakern.integrations.transformers import attention, masks

    transformers.AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, masks.build)
