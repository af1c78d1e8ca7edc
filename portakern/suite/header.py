"""Cases for the header's fragment level, which the ops do not use directly."""

from __future__ import annotations

import torch

from portakern.ops import plans
from portakern.suite.accuracy import require_equal
from portakern.suite.case import Cases, Trial


def fragments(trial: Trial, dtype: torch.dtype, offset: int = 0) -> None:
    """Small integers make the product exact in every dtype. An offset takes memcpy_async off its aligned path."""
    total = torch.int32 if dtype == torch.int8 else torch.float32
    a, b = (trial.integers(rows, 128, low=-9, high=9, dtype=dtype)[:, offset : offset + 96] for rows in (32, 48))
    c, copy = trial.integers(32, 48, dtype=total), trial.empty((32, 48), dtype=total)
    expected = (c + a.double() @ b.double().T).to(total)
    plans.kernel("fragment_matmul", element=dtype)(a, b, c, copy, grid=(2, 3))
    require_equal(c, expected)
    require_equal(copy, expected)


CASES = Cases("header")
for _dtype in (torch.float16, torch.bfloat16, torch.int8):
    CASES.add(fragments, dtype=_dtype)
CASES.add(fragments, dtype=torch.float16, offset=1)
