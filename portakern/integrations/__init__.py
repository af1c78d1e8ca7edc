"""Puts the ops into other libraries. None of them is imported until its `register()` is called."""

from portakern.integrations import fla, peft, transformers

__all__ = ["fla", "peft", "transformers"]
