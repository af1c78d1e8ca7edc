"""Softmax, log-softmax and cross-entropy."""

from portakern.ops.softmax.api import log_softmax, softmax
from portakern.ops.softmax.examples import default_kernels
from portakern.ops.softmax.loss import cross_entropy

__all__ = ["cross_entropy", "default_kernels", "log_softmax", "softmax"]
