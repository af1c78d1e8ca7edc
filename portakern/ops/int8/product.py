"""Chooses tiles for an int8 product, and launches it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from portakern import tuning
from portakern.dispatch import Site
from portakern.kernel import Kernel
from portakern.ops import partial_sums, plans
from portakern.targets import Target

OVERFLOWING_DEPTH = 2**31 // 128**2
_MOST_STAGES = 12
_MOST_SUMS = 128  # in a lane's registers
_LEAST_STEPS_IN_SPLIT = 8


class Form(NamedTuple):
    """As the parameters of kernels/int8/matmul.cpp."""

    a_block: int = 0
    b_block: int = 0
    high_plane: int = False

    @property
    def accumulators(self) -> int:
        return 1 + self.high_plane + bool(self.a_block or self.b_block)


class Operands(NamedTuple):
    """As that kernel's arguments."""

    a: torch.Tensor
    b: torch.Tensor
    a_high: torch.Tensor | None = None
    a_block_scales: torch.Tensor | None = None
    b_block_scales: torch.Tensor | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Tiles:
    rows: int
    cols: int
    depth: int
    wave_rows: int
    wave_cols: int
    stages: int = 1
    resident: int = 1

    def shared_bytes(self, form: Form) -> int:
        factors = ((1 + form.high_plane) * self.rows + self.cols) * self.depth
        sides = ((form.a_block, self.rows), (form.b_block, self.cols))
        scales = sum(
            plans.round_up(4 * plans.ceil_div(self.depth, block) * lines, 128) for block, lines in sides if block
        )
        rest = plans.scratch_bytes(self.wave_rows * self.wave_cols) + 2 * plans.ALIGNMENT_BYTES
        return self.stages * (factors + scales) + rest


class Choice:
    """How an [M, K] x [N, K] product is cut into jobs on a target."""

    def __init__(self, target: Target, multiprocessors: int, M: int, N: int, K: int, form: Form) -> None:
        def jobs(tiles: Tiles) -> int:
            return plans.ceil_div(M, tiles.rows) * plans.ceil_div(N, tiles.cols)

        def cost(tiles: Tiles) -> int:
            """Rounds of jobs, each as long as its tile is wide, and some more for loading the left factor."""
            return plans.ceil_div(jobs(tiles), multiprocessors) * (tiles.cols + tiles.rows // 2)

        tilings = _deepest(sorted(_shapes(target, M, form), key=cost), target, form)
        ruled = plans.first_that_fits(tilings, lambda tiles: tiles.shared_bytes(form), target)
        self.form = form
        self.tiles = tuning.choose(
            "int8", target, str(form), ruled, lambda: _deepest(_candidates(target, ruled, form), target, form)
        )
        most_splits = K // min(self.tiles.depth, 128) // _LEAST_STEPS_IN_SPLIT
        self.splits = max(min(multiprocessors // max(jobs(self.tiles), 1), most_splits), 1)
        self.jobs = jobs(self.tiles) * self.splits

    def written(self, output: torch.dtype) -> torch.dtype:
        return torch.float32 if self.splits > 1 and output.is_floating_point else output

    def kernel(self, output: torch.dtype, bias: torch.dtype = torch.float32) -> Kernel:
        parameters = {**vars(self.tiles), **self.form._asdict()}
        return plans.kernel("int8/matmul", output=self.written(output), bias=bias, split=self.splits > 1, **parameters)


def _shapes(target: Target, rows: int, form: Form) -> Iterator[Tiles]:
    block = min((size for size in (form.a_block, form.b_block) if size), default=0)
    if target.asynchronous_products and target.shared_limit >= 128 * 1024:
        height = 64 if rows <= 64 else 128
        widths = (cols for cols in (256, 224, 192, 176, 160, 128, 112, 96, 64, 32) if cols * form.accumulators <= 256)
        depth = 128 if form.high_plane else max(2 * block, 128)  # one block is scaled while the next is multiplied
        yield from (Tiles(height, cols, depth, height // 16, 1) for cols in widths)
        return
    roomy = form.accumulators == 1 and not target.bulky_operands
    height = 32 if rows <= 32 else 128 if form.accumulators == 1 else 64
    usual_depth = 128 if target.wave_size == 64 or height == 32 else 64
    depth = block if block and target.bulky_operands else max(block, usual_depth)
    yield Tiles(height, 128 if roomy and height > 32 else 64, depth, 2, 2)


def _candidates(target: Target, ruled: Tiles, form: Form) -> Iterator[Tiles]:
    if target.asynchronous_products:  # the width was chosen to fill the device, so it stays
        yield from (replace(ruled, depth=depth) for depth in (64, 128, 256))
        return
    for wave_rows, rows, cols, depth in itertools.product((2, 4), (32, 64), (64, 128), (64, 128)):
        if rows * cols // 2 * form.accumulators <= _MOST_SUMS * target.wave_size:
            yield Tiles(wave_rows * rows, cols, depth, wave_rows, 2)


def _deepest(shapes: Iterable[Tiles], target: Target, form: Form) -> Iterator[Tiles]:
    """Each with as many stages as fit, if any do."""
    most = _MOST_STAGES if target.persistent_blocks else 1 if target.prefetches_in_registers else 4
    for shape in shapes:
        staged = (replace(shape, stages=stages) for stages in range(most, 0, -1))
        yield from itertools.islice(plans.that_fit(staged, lambda tiles: tiles.shared_bytes(form), target), 1)


def prepare(
    site: Site, operands: Operands, form: Form, shape: Sequence[int], output: torch.dtype
) -> Callable[..., torch.Tensor]:
    """What multiplies operands laid out as these are, given those that are not None. The result has that shape."""
    (M, K), N, empty = operands.a.shape, len(operands.b), site.empty
    choice = Choice(site.target, site.device.multiprocessors, M, N, K, form)
    parts_shape, written = (choice.splits, M, N), choice.written(output)
    parts = empty(parts_shape, dtype=written)
    bias = torch.float32 if operands.bias is None else operands.bias.dtype
    launch = choice.kernel(output, bias).prepare(*operands, parts, choice.jobs)
    add_up = choice.splits > 1 and partial_sums.prepare(parts.transpose(0, 1), empty((M, N), dtype=output))

    def multiply(*tensors: Any) -> torch.Tensor:
        out = empty(shape, dtype=output)
        if add_up:
            launch(*tensors, parts := empty(parts_shape, dtype=written))
            add_up(parts, out)
        else:
            launch(*tensors, out)
        return out

    return multiply
