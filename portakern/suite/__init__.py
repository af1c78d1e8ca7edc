"""The numerics suite: written once, and run for every target by pytest and by the command line."""

from portakern.suite import (
    attention,
    attention_gradients,
    attention_parts,
    header,
    int8,
    int8_linear,
    inverse,
    kvcache,
    softmax,
)
from portakern.suite.case import Case, Outcome, Scale, run

__all__ = ["CASES", "Case", "Outcome", "Scale", "run"]

CASES: tuple[Case, ...] = (
    *header.CASES,
    *attention.CASES,
    *attention_gradients.CASES,
    *attention_parts.CASES,
    *kvcache.CASES,
    *softmax.CASES,
    *int8.CASES,
    *int8_linear.CASES,
    *inverse.CASES,
)
