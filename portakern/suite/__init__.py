"""The numerics suite: written once, and run for every target by pytest and by the command line."""

from portakern.suite import attention, header, int8, inverse, softmax
from portakern.suite.case import Case, Outcome, Scale, run

__all__ = ["CASES", "Case", "Outcome", "Scale", "run"]

CASES: tuple[Case, ...] = (*header.CASES, *attention.CASES, *softmax.CASES, *int8.CASES, *inverse.CASES)
