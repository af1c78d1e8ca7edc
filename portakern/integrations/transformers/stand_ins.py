"""What our attention understands in place of a tensor, and everything else may still use as one."""

from __future__ import annotations

from typing import Any

import torch


class StandIn:
    def tensor(self) -> torch.Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no {name!r}")
        return getattr(self.tensor(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.tensor()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*plain(args), **{name: plain(value) for name, value in (kwargs or {}).items()})


class QuantizedStates(StandIn):
    """A layer's cached keys or values: int8 [B, H, T, D], with scales of [B, H, T]."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.dtype, self.shape = codes, scales, dtype, codes.shape

    def tensor(self) -> torch.Tensor:
        return (self.codes * self.scales[..., None]).to(self.dtype)


def plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(plain, value))
    return value.tensor() if isinstance(value, StandIn) else value
