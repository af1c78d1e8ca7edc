"""Stand-ins for a head's input and its logits. They note what a model does to them, until it asks for the loss.

So the model's own code still shifts the labels, counts the tokens and adds other losses, and whatever it does that
`linear_cross_entropy` cannot is refused, by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.nn import functional

from portakern.ops import autocast


class UnmatchedError(ValueError):
    """The fused loss would not be the model's."""


def refuse(reason: str) -> NoReturn:
    raise UnmatchedError(f"fuse_loss cannot match this model's loss: {reason}")


def _refusing(operator: str) -> Callable[..., NoReturn]:
    return lambda self, *_: self.refuse(operator)


@dataclass(frozen=True, eq=False)
class Deferred:
    x: torch.Tensor
    loss: Callable[..., torch.Tensor]  # with the signature of `linear_cross_entropy`
    role = ""

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def is_cuda(self) -> bool:
        return self.x.is_cuda

    def contiguous(self) -> Any:
        return self

    def refuse(self, what: str) -> NoReturn:
        refuse(f"it uses `{what}` on {self.role}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        self.refuse(name)

    __add__ = __radd__ = _refusing("+")
    __sub__ = __rsub__ = __neg__ = _refusing("-")
    __matmul__, __pow__, __setitem__ = _refusing("@"), _refusing("**"), _refusing("[] =")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _METHODS.get((cls, function))
        if name is None or not args or type(args[0]) is not cls:
            refuse(f"it uses `{getattr(function, '__name__', function)}` on {cls.role}")
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))


class Hidden(Deferred):
    role = "the input of its head, which must be one linear layer"

    def to(self, *args: Any, **kwargs: Any) -> Hidden:
        return Hidden(self.x.to(*args, **kwargs), self.loss)

    def float(self) -> Hidden:
        return self.to(torch.float32)

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Logits:
        x, weight = autocast.factors(self.x, weight)
        return Logits(x, self.loss, weight, bias)


@dataclass(frozen=True, eq=False)
class Logits(Deferred):
    """outer · tanh(inner · (x weightᵀ + bias)), or with no `inner`, outer · (x weightᵀ + bias)."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    outer: float = 1.0
    inner: float | None = None
    role = "its logits, which may only be scaled or capped before the cross-entropy"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.x.shape[:-1], self.weight.shape[0]))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Logits:
        """The logits are made in fp32, where the weight is."""
        return self

    def __mul__(self, factor: Any) -> Logits:
        return replace(self, outer=self.outer * factor) if isinstance(factor, (int, float)) else self.refuse("*")

    def __truediv__(self, divisor: Any) -> Logits:
        return self * (1 / divisor) if isinstance(divisor, (int, float)) else self.refuse("/")

    def tanh(self) -> Logits:
        return replace(self, inner=self.outer, outer=1.0) if self.inner is None else refuse("it caps its logits twice")

    def view(self, *shape: Any) -> Logits:
        *rows, classes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        if classes != self.weight.shape[0]:
            self.refuse(f"view{(*rows, classes)}")
        return replace(self, x=self.x.reshape(*rows, self.x.shape[-1]))

    def __getitem__(self, index: Any) -> Logits:
        index = index if isinstance(index, tuple) else (index,)
        if not all(part is ... or isinstance(part, slice) for part in index):
            self.refuse("[]")
        classes = index[-1]
        if classes in (..., slice(None)) or (len(index) < self.x.dim() and ... not in index):
            return replace(self, x=self.x[index])
        bias = None if self.bias is None else self.bias[classes]
        return replace(self, x=self.x[(*index[:-1], slice(None))], weight=self.weight[classes], bias=bias)

    def cross_entropy(self, target: torch.Tensor, **options: Any) -> torch.Tensor:
        unusual = [name for name in ("weight", "size_average", "reduce") if options.pop(name, None) is not None]
        if unusual or self.x.dim() != 2 or target.is_floating_point():
            refuse(f"its cross-entropy has {unusual[0] if unusual else 'other than one class for each row'}")
        if self.inner is not None and not self.outer > 0:
            refuse(f"it caps its logits at {self.outer}")
        x, bias, scale = self.x, self.bias, self.outer * (1.0 if self.inner is None else self.inner)
        if not math.isclose(scale, 1):
            x, bias = x * scale, None if bias is None else bias * scale
        with torch.autocast(x.device.type, enabled=False):  # the factors were cast as the head would have them
            softcap = None if self.inner is None else self.outer
            return self.loss(x, self.weight, target.to(x.device), bias=bias, softcap=softcap, **options)

    __rmul__, reshape, float = __mul__, view, to


_METHODS = {
    (Hidden, functional.linear): "linear",
    (Logits, functional.cross_entropy): "cross_entropy",
    (Logits, torch.tanh): "tanh",
    (Logits, functional.tanh): "tanh",
}
