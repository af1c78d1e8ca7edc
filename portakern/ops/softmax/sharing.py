"""How threads and blocks share rows: a rule over the rows' shape and the device's limits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from portakern.ops.sizes import ceil_div, power_of_two_from
from portakern.runtime.targets import KIB, Target

_USUAL_THREADS, _MOST_THREADS = 256, 1024  # the latter also fill a multiprocessor
_RUNS, _SINGLES = 4, 16  # that a lane has in flight: vectors, or else single elements
_LEAST_LANES = 4
_LINE_RUNS = 8  # a long row starts up to this many runs into its first batch
_LEAST_PART_BYTES = 16 * KIB  # a smaller part is done before the blocks have talked
_RESERVED_BYTES = 2 * KIB  # of each block's shared memory, for its summaries and for the driver
_SUMMARY_BYTES = 12
_STRIP_RUNS = 8  # that a lane holds, of all inputs together
_DEEP_STRIP = 128  # elements in a row; beyond that a lane holds twice as many runs, so that the strip stays wide
_NARROWEST_STRIP, _WIDEST_SHARED_STRIP = 2, 16  # vectors; no wave has fewer lanes than the latter


@dataclass(frozen=True)
class Shape:
    rows: int
    size: int
    width: int  # elements in the widest access that suits every operand
    input_bytes: int  # of one element of each input together
    inputs: int = 1
    ragged: bool = False  # whether rows may start or end between those accesses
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
    parts: int = 1  # blocks for one row
    clustered: bool = False
    kept: int = 0  # batches in shared memory
    thread_bound: int = _MOST_THREADS
    resident: int = 1
    strips: int = 0  # in a block, each with that many threads, if a run is of neighbouring rows

    @property
    def edges(self) -> int:
        """The single elements that a lane may have to take at each end of a row."""
        return ceil_div(self.width - 1, self.lanes) if self.ragged else 0

    def exchanged_bytes(self, target: Target) -> int:
        """In strips: two floats for each of a block's rows, from each wave that has a share of it."""
        waves = self.threads // target.wave_size
        return 8 * waves * self.threads // self.lanes * self.width if waves > 1 and self.lanes > 1 else 0


def choose(shape: Shape, target: Target, multiprocessors: int, most_threads: int) -> Sharing:
    usual, most = min(_USUAL_THREADS, most_threads), min(_MOST_THREADS, most_threads)
    if shape.neighbours > 1:
        return _across(shape, target, multiprocessors, usual)
    if shape.ragged and shape.size < 2 * shape.width:  # such a row is nearly all edges
        return Sharing(1, _RUNS, power_of_two_from(ceil_div(shape.size, _RUNS)), usual)
    runs = shape.size // shape.width
    lanes = power_of_two_from(ceil_div(runs, _RUNS))
    if lanes <= usual:
        # Neighbouring lanes should fill cache sectors between them, with runs or with edges.
        lanes = max(lanes, _LEAST_LANES if shape.ragged else min(power_of_two_from(runs), _LEAST_LANES))
        return Sharing(shape.width, power_of_two_from(ceil_div(runs, lanes)), lanes, usual, shape.ragged)
    if not shape.summarises:
        parts = ceil_div(shape.size + _LINE_RUNS * shape.width, usual * _RUNS * shape.width)
        return Sharing(shape.width, _RUNS, usual, usual, shape.ragged, parts=parts)
    return _long(shape, target, multiprocessors, usual, most)


def _long(shape: Shape, target: Target, multiprocessors: int, usual: int, most: int) -> Sharing:
    """The fewest threads that hold a row, since the more rows a multiprocessor has, the better their passes overlap."""
    row_bytes = shape.size * shape.input_bytes

    def sharing(threads: int, parts: int, clustered: bool = True) -> Sharing:
        runs, clustered = _RUNS // shape.inputs, clustered and parts > 1
        return Sharing(shape.width, runs, threads, threads, shape.ragged, long=True, parts=parts, clustered=clustered)

    busy_parts = max(1, min(multiprocessors // shape.rows, row_bytes // _LEAST_PART_BYTES))
    if busy_parts > 2 * target.cluster_limit:
        return sharing(usual, min(4 * busy_parts, row_bytes // _LEAST_PART_BYTES), clustered=False)

    clusters = [
        parts for parts in (1, 2, 4, 8) if min(busy_parts, target.cluster_limit) <= parts <= target.cluster_limit
    ]
    choices = [(threads, clusters[0]) for threads in (usual // 2, usual)][not shape.writes :]
    choices += [(min(2 * usual, most), parts) for parts in clusters] + [(most, clusters[-1])]
    for threads, parts in choices:
        # The last choice leaves a block alone on its multiprocessor, which is worse than reading a third twice.
        needed = row_bytes * 2 // 3 if (threads, parts) == choices[-2] else row_bytes
        holds = not shape.writes or _capacity(sharing(threads, parts), shape, target) * parts >= needed
        fills = 2 * shape.rows * parts * threads > multiprocessors * _MOST_THREADS
        if holds and (fills or 2 * _batch_bytes(sharing(threads, parts), shape) * parts > row_bytes):
            break
    return _keeping(sharing(threads, parts), shape, target)


def _across(shape: Shape, target: Target, multiprocessors: int, threads: int) -> Sharing:
    """A block takes a strip of neighbouring rows, as wide as it can be while each lane has one batch."""
    runs = _RUNS if shape.size <= 2 * _RUNS else _SINGLES
    narrowest = min(power_of_two_from(min(shape.neighbours, shape.rows)), target.wave_size, threads)
    lanes = min(power_of_two_from(ceil_div(shape.size, runs)), threads // narrowest)
    strips, batches = ceil_div(shape.rows, threads // lanes), ceil_div(shape.size, lanes * runs)
    parts = min(ceil_div(4 * multiprocessors, strips), batches // 2)
    sharing = Sharing(1, runs, lanes, threads, long=batches > 1, across=True, thread_bound=_USUAL_THREADS, resident=3)
    return replace(sharing, parts=parts) if parts > 2 else _keeping(sharing, shape, target)


def in_strips(shape: Shape, target: Target, multiprocessors: int, most_threads: int) -> Sharing | None:
    """For rows that lie side by side in whole vectors. None if they are so few and long that blocks must share them."""
    block, side_by_side = min(_USUAL_THREADS, most_threads), power_of_two_from(shape.neighbours // shape.width)
    most_runs = _STRIP_RUNS * (1 if shape.size <= _DEEP_STRIP else 2) // shape.inputs
    lanes, across = power_of_two_from(ceil_div(shape.size, most_runs)), _WIDEST_SHARED_STRIP
    if side_by_side < _LINE_RUNS:  # then a row's own lanes fill the sectors of a cache line, from one wave
        lanes, across = max(lanes, min(power_of_two_from(shape.size), _LEAST_LANES // side_by_side)), side_by_side
    threads = min(max(lanes * across, target.wave_size), block)
    lanes = min(lanes, threads // min(side_by_side, _NARROWEST_STRIP))
    runs = min(max(power_of_two_from(ceil_div(shape.size, lanes)), 2), most_runs)
    batches = ceil_div(shape.size, lanes * runs)
    if batches > 2 and shape.rows // shape.width * lanes < multiprocessors * threads:
        return None
    return Sharing(
        shape.width, runs, lanes, threads, long=batches > 1, across=True, thread_bound=_USUAL_THREADS,
        resident=2 if runs * shape.inputs > _RUNS else 4, strips=block // threads if threads == target.wave_size else 1,
    )  # fmt: skip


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
    part = ceil_div(shape.size, sharing.parts) + _LINE_RUNS * sharing.width * sharing.ragged
    batches = ceil_div(part, sharing.lanes * sharing.runs * sharing.width)
    return replace(sharing, kept=min(batches - 1, _shelves(sharing, shape, target)))
