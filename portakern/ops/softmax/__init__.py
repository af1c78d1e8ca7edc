"""Softmax, log-softmax and cross-entropy, alone or with the linear layer before it."""

from portakern.ops.softmax.api import log_softmax, softmax
from portakern.ops.softmax.family import FAMILY
from portakern.ops.softmax.linear.api import linear_cross_entropy
from portakern.ops.softmax.loss import cross_entropy

__all__ = ["FAMILY", "cross_entropy", "linear_cross_entropy", "log_softmax", "softmax"]
