"""The gated delta rule: the linear attention of Gated DeltaNet, Qwen3-Next and Qwen3.5."""

from portakern.ops.delta_rule.api import gated_delta_rule
from portakern.ops.delta_rule.family import FAMILY

__all__ = ["FAMILY", "gated_delta_rule"]
