"""Counts shared memory's bank conflicts in emulated kernels, by the model in backends/host/banks.h."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import numpy

from portakern.runtime.drivers import host

_WIDEST = 16


@contextlib.contextmanager
def slowdowns() -> Iterator[dict[tuple[str, int], float]]:
    """On leaving, holds for each kind of access, such as ("read", 16), its cycles over those with no conflict.

    It sees vectors, products' operands and a team's loads and stores, in every host launch of the process.
    It does not see single elements that a kernel reaches for itself.
    """
    result: dict[tuple[str, int], float] = {}
    totals = numpy.zeros((2, 2, _WIDEST + 1), numpy.int64)
    watcher = ctypes.c_void_p.in_dll(host.runtime(), "pk_bank_totals")
    watcher.value = totals.ctypes.data
    try:
        yield result
    finally:
        watcher.value = None
    least, taken = totals
    for writes, width in numpy.argwhere(least).tolist():
        result["write" if writes else "read", width] = float(taken[writes, width] / least[writes, width])
