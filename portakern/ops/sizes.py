"""Arithmetic on sizes."""

from __future__ import annotations


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two_from(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def range_top(length: int) -> int:
    """The end of the range that a length is in. There are four from one power of two to the next."""
    return ((length - 1) | (1 << max((length - 1).bit_length() - 3, 0)) - 1) + 1
