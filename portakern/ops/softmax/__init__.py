"""Softmax, log-softmax and cross-entropy."""

from portakern.ops.softmax.api import log_softmax, softmax
from portakern.ops.softmax.family import FAMILY
from portakern.ops.softmax.loss import cross_entropy

__all__ = ["FAMILY", "cross_entropy", "log_softmax", "softmax"]
