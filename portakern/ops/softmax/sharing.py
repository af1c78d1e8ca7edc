"""How threads and blocks share rows: a rule over the rows' shape and the device's limits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from portakern.ops.plans import ceil_div, power_of_two_from
from portakern.targets import KIB, Target

_USUAL_THREADS, _MOST_THREADS = 256, 1024  # the latter also fill a multiprocessor
_RUNS, _SINGLES = 4, 16  # that a lane has in flight: vectors, or else single elements
_STAGED_BYTES = 256  # a ragged row under this size is mostly edges
_LEAST_PART_BYTES = 16 * KIB  # a smaller part is done before the blocks have talked
_RESERVED_BYTES = 2 * KIB  # of each block's shared memory, for its summaries and for the driver
_SUMMARY_BYTES = 12


@dataclass(frozen=True)
class Shape:
    rows: int
    size: int
    width: int  # elements in the widest access that suits every operand
    input_bytes: int  # of one element of each input together
    inputs: int = 1
    ragged: bool = False  # whether rows may start or end between those accesses
    dense: bool = False  # whether each operand is aligned and has no gaps
    neighbours: int = 1  # rows that lie side by side in memory, if a row's own elements do not
    summarises: bool = True
    writes: bool = True


@dataclass(frozen=True)
class Sharing:
    width: int
    runs: int
    lanes: int  # for one row, in one block
    threads: int
    ragged: bool = False
    long: bool = False
    across: bool = False
    staged: bool = False
    parts: int = 1  # blocks for one row
    clustered: bool = False
    kept: int = 0  # batches in shared memory
    thread_bound: int = _MOST_THREADS
    resident: int = 1


def choose(shape: Shape, target: Target, multiprocessors: int, most_threads: int) -> Sharing:
    usual, most = min(_USUAL_THREADS, most_threads), min(_MOST_THREADS, most_threads)
    if shape.neighbours > 1:
        return _across(shape, target, multiprocessors, usual)
    row_bytes = shape.size * shape.input_bytes
    if shape.ragged and shape.dense and shape.size * 16 < _STAGED_BYTES * shape.width:
        lanes = power_of_two_from(ceil_div(row_bytes, 96))
        return Sharing(1, 8, lanes, usual // 2, long=True, staged=True)

    width = 1 if shape.ragged and shape.size < 2 * shape.width else shape.width
    ragged, runs = shape.ragged and width > 1, _RUNS
    lanes = power_of_two_from(ceil_div(shape.size // width, runs))
    if lanes <= min(2 * usual, most):
        lanes = max(lanes, width if ragged else min(2, shape.size // width))
        return Sharing(width, runs, lanes, max(lanes, usual), ragged)

    sharing = Sharing(width, runs, usual, usual, ragged, long=True)
    if not shape.summarises:
        return replace(sharing, long=False, parts=ceil_div(shape.size + 8 * width, usual * runs * width))
    sharing = replace(sharing, runs=runs // shape.inputs)
    wanted = max(1, min(ceil_div(2 * multiprocessors, shape.rows), row_bytes // _LEAST_PART_BYTES))
    if wanted > 8 * target.cluster_limit or (target.cluster_limit == 1 and wanted > 2):
        return replace(sharing, parts=wanted)

    parts = power_of_two_from(wanted)
    if shape.writes:
        parts = max(parts, power_of_two_from(ceil_div(row_bytes, _capacity(sharing, shape, target))))
    parts = min(parts, target.cluster_limit)
    sharing = replace(sharing, parts=parts, clustered=parts > 1)
    while sharing.threads < most and (
        2 * shape.rows * parts * sharing.threads <= multiprocessors * _MOST_THREADS
        or (shape.writes and _capacity(sharing, shape, target) * parts < row_bytes)
    ):
        sharing = replace(sharing, lanes=2 * sharing.lanes, threads=2 * sharing.threads)
    return _keeping(sharing, shape, target)


def _across(shape: Shape, target: Target, multiprocessors: int, threads: int) -> Sharing:
    """A block takes a strip of neighbouring rows, as wide as it can be while each lane has one batch."""
    runs = _RUNS if shape.size <= 2 * _RUNS else _SINGLES
    narrowest = min(power_of_two_from(min(shape.neighbours, shape.rows)), target.wave_size, threads)
    lanes = min(power_of_two_from(ceil_div(shape.size, runs)), threads // narrowest)
    strips, batches = ceil_div(shape.rows, threads // lanes), ceil_div(shape.size, lanes * runs)
    parts = min(ceil_div(4 * multiprocessors, strips), batches // 2)
    sharing = Sharing(1, runs, lanes, threads, long=batches > 1, across=True, thread_bound=_USUAL_THREADS, resident=3)
    return replace(sharing, parts=parts) if parts > 2 else _keeping(sharing, shape, target)


def _batch_bytes(sharing: Sharing, shape: Shape) -> int:
    return sharing.threads * sharing.runs * sharing.width * shape.input_bytes


def _shelves(sharing: Sharing, shape: Shape, target: Target) -> int:
    """The batches that fit in a block's share of shared memory, when its multiprocessor is full."""
    room = target.shared_limit * sharing.threads // _MOST_THREADS - _RESERVED_BYTES
    room -= sharing.across * sharing.thread_bound * _SUMMARY_BYTES
    return max(room // _batch_bytes(sharing, shape), 0)


def _capacity(sharing: Sharing, shape: Shape, target: Target) -> int:
    return (_shelves(sharing, shape, target) + 1) * _batch_bytes(sharing, shape)


def _keeping(sharing: Sharing, shape: Shape, target: Target) -> Sharing:
    """With as many batches in shared memory as are of use."""
    if not (shape.writes and shape.summarises and sharing.long):
        return sharing
    part = ceil_div(shape.size, sharing.parts) + 8 * sharing.width * sharing.ragged
    batches = ceil_div(part, sharing.lanes * sharing.runs * sharing.width)
    return replace(sharing, kept=min(batches - 1, _shelves(sharing, shape, target)))
