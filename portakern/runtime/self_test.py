"""Known products and a known copy, run on a device under one lowering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portakern.runtime import arguments, launch, manifest, sources
from portakern.runtime.drivers.base import Device, Geometry
from portakern.runtime.errors import DeviceError
from portakern.runtime.targets import Target

_ROWS, _PART_BYTES = 64, 32  # as in known_answers.cpp
_JOBS, _STEPS = 2, 3  # the third tile takes the first one's place in its ring
_COPIED = (5, 268)  # a row takes more than one load of a wave, and ends within another
_UNTOUCHED = 12345
_TOLERANCE = 0.25  # answers are whole numbers, which RDNA 3's float products miss by a little


class FaultError(DeviceError):
    """The device failed while a self-test ran, and this process can no longer use it."""


class _Answer(NamedTuple):
    what: str
    result: torch.Tensor  # on the device
    expected: torch.Tensor


def kernel_sources(target: Target) -> dict[str, str]:
    """By the kernels' names."""
    names = ["known_answers", *(["known_cluster"] if target.cluster_limit > 1 else [])]
    start = f"#include <portakern.h>\n#define SIDE {_side(target)}\n"
    return {name: f"{start}{sources.self_test_source(name)}\nPK_MANIFEST({name})\n" for name in names}


def build(device: Device, target: Target) -> dict[str, bytes]:
    return {name: device.compiler().build(text, target).image for name, text in kernel_sources(target).items()}


def wrong_answers(device: Device, target: Target) -> list[str]:
    """What that lowering gets wrong there. It waits for the current stream."""
    images, where = build(device, target), device.torch_device
    parts = [_products(dtype, _side(target), where) for dtype in (torch.float16, torch.bfloat16, torch.int8)]
    parts.append(_copy(where))
    answers, given = [answer for answer, _ in parts], [tensor for _, tensors in parts for tensor in tensors]
    launches = [("known_answers", [*given, _JOBS], (_JOBS, len(parts), 1))]
    if "known_cluster" in images:
        answers.append(clusters := _clusters(target.cluster_limit, where))
        launches.append(("known_cluster", [clusters.result], (len(clusters.expected), 1, 1)))
    for name, values, grid in launches:
        _launch(device, images[name], name, values, grid)
    try:
        results = [answer.result.cpu() for answer in answers]
    except RuntimeError as error:
        raise FaultError(str(error).partition("\n")[0]) from error
    return [
        answer.what
        for answer, result in zip(answers, results, strict=True)
        if not ((result - answer.expected).abs() <= _TOLERANCE).all()
    ]


def _side(target: Target) -> int:
    """A native lowering has instructions that only large tiles reach. The others would just be slow to compile."""
    return 16 if target.matrix in ("plain", "alias") else 64


def _products(dtype: torch.dtype, side: int, where: torch.device) -> tuple[_Answer, list[torch.Tensor]]:
    """Each tensor is a corner of a larger one, so that a read or a write past an edge shows."""
    depth, part_depth, is_float = 2 * side // dtype.itemsize, _PART_BYTES // dtype.itemsize, dtype.is_floating_point
    M, N, K = _JOBS * _ROWS - 28, side - 4, _STEPS * depth - depth // 2
    most, generator = 3 if is_float else 127, torch.Generator().manual_seed(0)  # a part is then exact in bfloat16
    stored = torch.randint(-most, most + 1, (2, _JOBS * _ROWS, _STEPS * depth), generator=generator, device="cpu")
    factors = stored.to(dtype).to(where)
    stored[:, :, K:] = 0
    a, b = stored[0, :M], stored[1, :N]

    parts = {k: a[:, k : k + part_depth] @ b[:, k : k + part_depth].T for k in range(0, K, depth)}
    chained = sum(part @ b[:, k : k + N] for k, part in parts.items())
    expected = torch.full((2, _JOBS * _ROWS, side), _UNTOUCHED, device="cpu")
    out = expected.to(torch.float32 if is_float else torch.int32).to(where)
    expected[0, :M, :N] = whole = a @ b.T
    expected[1, :M, :N] = whole.sum(1, keepdim=True) + chained if is_float else parts[max(parts)]
    answer = _Answer(f"{str(dtype).removeprefix('torch.')} products", out, expected)
    return answer, [factors[0, :M, :K], factors[1, :N, :K], out[:, :M, :N]]


def _copy(where: torch.device) -> tuple[_Answer, list[torch.Tensor]]:
    rows, cols = _COPIED
    words = torch.arange(1, 1 + rows * (cols + 4), dtype=torch.int32, device="cpu").view(rows, -1)
    expected = words[:, :cols].flatten().flip(0)
    result = torch.zeros_like(expected).to(where)
    return _Answer("copies", result, expected), [words.to(where)[:, :cols], result]


def _clusters(size: int, where: torch.device) -> _Answer:
    expected = torch.arange(2 * size, dtype=torch.int32, device="cpu").view(2, size).repeat_interleave(size, 0)
    return _Answer("clusters", torch.full_like(expected, _UNTOUCHED).to(where), expected)


def _launch(device: Device, image: bytes, name: str, values: Sequence[Any], grid: tuple[int, int, int]) -> None:
    described = manifest.read(image)
    geometry = Geometry(grid, (described.threads, 1, 1), described.shared_bytes)
    function, packed = device.load(image, name, described), arguments.pack(name, described, values)
    start = launch.repeatable(launch.Prepared(device, function, described, packed, geometry))
    start(*(value for value in values if isinstance(value, torch.Tensor)))
