"""A known product, run on a device before a lowering is trusted there.

A vendor's wmma library may compile without complaint for an architecture that it does not know, and multiply nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from portakern.runtime import arguments, launch, manifest, sources, targets
from portakern.runtime.drivers.base import Device, Geometry
from portakern.runtime.drivers.gpu import Gpu
from portakern.runtime.errors import DeviceError, Error
from portakern.runtime.targets import Target

KERNEL = "fragment_matmul"

ELEMENTS = {torch.float16: "pk::half", torch.bfloat16: "pk::bfloat16", torch.int8: "pk::int8"}


def is_product_right(dtype: torch.dtype, where: torch.device, start: Callable[..., None]) -> bool:
    """`start` runs one block of KERNEL on the tensors it is given."""
    generator, total = torch.Generator().manual_seed(0), torch.int32 if dtype == torch.int8 else torch.float32
    a, b, c = (torch.randint(-9, 10, (16, cols), generator=generator, device="cpu") for cols in (64, 64, 16))
    results = [c.to(total).to(where), torch.zeros_like(c, dtype=total).to(where)]
    start(a.to(dtype).to(where), b.to(dtype).to(where), *results)
    return all(error_share(result.cpu(), a, b, c) <= 1 for result in results)


def error_share(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> float:
    """Of what `c + a @ b.T` may lose, for small integers. A misplaced element costs at least 1, which is far more.

    RDNA 3's float products are not exact even on those, so a float sum may lose a unit in the last place at each term.
    """
    a, b, c = a.double(), b.double(), c.double()
    eps = torch.finfo(result.dtype).eps if result.is_floating_point() else torch.finfo(torch.float64).eps
    allowed = a.shape[1] * eps * (c.abs() + a.abs() @ b.abs().T)
    return ((result - (c + a @ b.T)).abs() / allowed).max().item()


def build(device: Device, target: Target, dtype: torch.dtype) -> bytes:
    text = f"#define ELEMENT {ELEMENTS[dtype]}\n{sources.self_test_source(KERNEL)}\nPK_MANIFEST({KERNEL})\n"
    return device.compiler().build(text, target).image


def settle(gpu: Gpu) -> None:
    """An architecture outside the table keeps the alias lowering if that works, and else gets plain arithmetic."""
    if gpu.target.name in targets.TARGETS:
        return
    try:
        require(gpu, gpu.target)
    except Error as error:
        require(gpu, plain := replace(gpu.target, matrix="plain"))
        gpu.target, reason = plain, str(error).splitlines()[0]
        message = f"portakern multiplies in plain arithmetic on {plain.name}, which is slow. {reason}"
        warnings.warn(message, stacklevel=2)


def require(gpu: Gpu, target: Target) -> None:
    """Raises DeviceError if that lowering multiplies wrongly there."""
    if target.matrix not in gpu.trusted:
        with gpu.outside_capture():
            run(gpu, target)
        gpu.trusted.add(target.matrix)


def run(device: Device, target: Target) -> None:
    """Raises DeviceError if a product is wrong. It waits for the current stream."""
    for dtype in ELEMENTS:
        if not is_product_right(dtype, device.torch_device, _one_block(device, build(device, target, dtype))):
            raise DeviceError(
                f"The {target.matrix} lowering gets a known {dtype} product wrong on the {device.name} "
                f"({target.name}): install a release of the vendor's toolchain that supports this GPU."
            )


def _one_block(device: Device, image: bytes) -> Callable[..., None]:
    described = manifest.read(image)
    function = device.load(image, KERNEL, described)
    geometry = Geometry((1, 1, 1), (described.threads, 1, 1), described.shared_bytes)

    def start(*tensors: torch.Tensor) -> None:
        packed = arguments.pack(KERNEL, described, tensors)
        launch.repeatable(launch.Prepared(device, function, described, packed, geometry))(*tensors)

    return start
