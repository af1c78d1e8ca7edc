"""The inverse of unit triangular chunks, as linear attention's delta rule needs it."""

from portakern.ops.inverse.api import chunked_inverse
from portakern.ops.inverse.family import FAMILY

__all__ = ["FAMILY", "chunked_inverse"]
