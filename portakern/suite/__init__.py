"""The numerics suite: written once, and run for every target by pytest and by the command line."""

from portakern.ops import FAMILIES
from portakern.suite import header
from portakern.suite.case import Case, Outcome, Scale, run

__all__ = ["CASES", "Case", "Outcome", "Scale", "run"]

CASES: tuple[Case, ...] = (
    *header.CASES,
    *(case for family in FAMILIES.values() for cases in family.gathered(family.suite, "CASES") for case in cases),
)
