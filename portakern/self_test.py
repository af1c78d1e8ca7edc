"""A known product, run on a device before a lowering is trusted there.

A vendor's wmma library may compile without complaint for an architecture that it does not know, and multiply nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from portakern import arguments, manifest, sources
from portakern.drivers.base import Device, Geometry
from portakern.errors import DeviceError
from portakern.launch import Launch
from portakern.targets import Target

KERNEL = "fragment_matmul"

ELEMENTS = {torch.float16: "pk::half", torch.bfloat16: "pk::bfloat16", torch.int8: "pk::int8"}


def is_product_right(dtype: torch.dtype, where: torch.device, launch: Callable[..., None]) -> bool:
    """`launch` runs one block of KERNEL on the tensors it is given. Small integers make every dtype exact."""
    generator, total = torch.Generator().manual_seed(0), torch.int32 if dtype == torch.int8 else torch.float32
    a, b, c = (torch.randint(-9, 10, (16, cols), generator=generator, device="cpu") for cols in (64, 64, 16))
    results = [c.to(total).to(where), torch.zeros_like(c, dtype=total).to(where)]
    launch(a.to(dtype).to(where), b.to(dtype).to(where), *results)
    return all(torch.equal(result.cpu(), (c + a @ b.T).to(total)) for result in results)


def build(device: Device, target: Target, dtype: torch.dtype) -> bytes:
    text = f"#define ELEMENT {ELEMENTS[dtype]}\n{sources.kernel_source(KERNEL)}\nPK_MANIFEST({KERNEL})\n"
    return device.compiler().build(text, target).image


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

    def launch(*tensors: torch.Tensor) -> None:
        Launch(device, function, described, arguments.pack(KERNEL, described, tensors), geometry)(*tensors)

    return launch
