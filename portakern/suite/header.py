"""Cases for the header's fragment level, which the ops do not use directly."""

from __future__ import annotations

import torch

from portakern.runtime import sources
from portakern.runtime.kernel import Kernel
from portakern.suite.accuracy import require_equal
from portakern.suite.case import Cases, Trial

_PADDED_COPY = """
extern "C" __global__ void padded_copy(const float* x, float* y) {
  __shared__ __align__(16) float rows[5][608];
  pk::memcpy_async(rows[0], 608, x, 600, 5, 600);
  pk::memcpy_commit();
  pk::memcpy_wait();
  for (int i = threadIdx.x; i < 5 * 600; i += blockDim.x) y[i] = rows[i / 600][i % 600];
}
"""

FRAGMENT_TYPES = (torch.float16, torch.bfloat16, torch.int8)


def fragment_matmul(dtype: torch.dtype) -> Kernel:
    return Kernel(sources.self_test_source("fragment_matmul"), "fragment_matmul", {"ELEMENT": dtype})


def error_share(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> float:
    """Of what `c + a @ b.T` may lose, for small integers. A misplaced element costs at least 1, which is far more.

    RDNA 3's float products are not exact even on those, so a float sum may lose a unit in the last place at each term.
    """
    a, b, c = a.double(), b.double(), c.double()
    eps = torch.finfo(result.dtype).eps if result.is_floating_point() else torch.finfo(torch.float64).eps
    allowed = a.shape[1] * eps * (c.abs() + a.abs() @ b.abs().T)
    return ((result - (c + a @ b.T)).abs() / allowed).max().item()


def fragments(trial: Trial, dtype: torch.dtype, offset: int = 0) -> None:
    """An offset takes memcpy_async off its aligned path."""
    total = torch.int32 if dtype == torch.int8 else torch.float32
    a, b = (trial.integers(rows, 128, low=-9, high=9, dtype=dtype)[:, offset : offset + 96] for rows in (32, 48))
    c, copy = trial.integers(32, 48, dtype=total), trial.empty((32, 48), dtype=total)
    before = c.clone()
    fragment_matmul(dtype)(a, b, c, copy, grid=(2, 3))
    trial.within(error_share(c, a, b, before))
    require_equal(copy, c)


def padded_copy(trial: Trial, threads: int) -> None:
    """The block is no whole number of waves of 64, and the rows lie apart in shared memory."""
    x, y = trial.normal(5, 600, dtype=torch.float32), trial.empty((5, 600), dtype=torch.float32)
    Kernel(_PADDED_COPY, "padded_copy")(x, y, grid=1, block=threads)
    require_equal(y, x)


CASES = Cases("header")
CASES.add(padded_copy, threads=96)
CASES.add(padded_copy, threads=40)
for _dtype in FRAGMENT_TYPES:
    CASES.add(fragments, dtype=_dtype)
CASES.add(fragments, dtype=torch.float16, offset=1)
