"""The kernels that usual calls use, for building without a GPU."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch

from portakern.kernel import Kernel
from portakern.ops.softmax import mask_gradient, sharing, sweep
from portakern.targets import Target

_MULTIPROCESSORS, _MOST_THREADS = 100, 1024


def default_kernels(target: Target) -> dict[str, Kernel]:
    def kernel(name: str, shape: sharing.Shape, *dtypes: torch.dtype | None, **config: Hashable) -> Kernel:
        return sweep.kernel(name, sharing.choose(shape, target, _MULTIPROCESSORS, _MOST_THREADS), dtypes, **config)

    bf16, fp32 = torch.bfloat16, torch.float32
    short, long = sharing.Shape(4096, 1024, 8, 2), sharing.Shape(4096, 50257, 8, 2, ragged=True)
    return {
        "bf16": kernel("forward", short, bf16, None, bf16, log=False, scaled=False),
        "fp32 long": kernel(
            "forward", replace(long, width=4, input_bytes=4), fp32, None, fp32, log=False, scaled=False
        ),
        "bf16 long backward": kernel(
            "backward", replace(long, input_bytes=4, inputs=2), bf16, bf16, bf16, log=False, masked=False
        ),
        "bf16 cross-entropy": kernel(
            "loss", replace(long, writes=False), bf16, None, None, target=torch.int64, smoothed=False
        ),
        "bf16 cross-entropy backward": kernel(
            "loss_backward", replace(long, summarises=False), bf16, None, bf16, target=torch.int64
        ),
        "bf16 broadcast mask's gradient": mask_gradient.kernel(bf16, bf16, fp32),
    }
