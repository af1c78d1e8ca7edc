"""A quantised layer's `.weight`: floats that are made when they are read, and that refuse to be written."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from portakern.runtime import torch_internals

_Tensor: Any = torch.Tensor
_DEVICE_QUERIES = tuple(getattr(_Tensor, name).__get__ for name in ("device", "is_cuda", "is_cpu", "is_meta"))
_OTHER_QUERIES = (
    *(getattr(_Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "layout", "requires_grad", "grad")),
    *(getattr(_Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")),
)
_UNFREEZERS = (_Tensor.requires_grad_, _Tensor.requires_grad.__set__)
_COPIERS = (_Tensor.__reduce_ex__, _Tensor.__deepcopy__)


def refuse_edit() -> NoReturn:
    raise RuntimeError(
        "a quantised layer's weight cannot be changed or trained: edit the float layer that its to_linear() or "
        "to_embedding() gives, or leave the layer in floats with `skip`. To merge an adapter, call "
        "pk.integrations.peft.register()"
    )


class ReadOnly(torch.Tensor):
    """A dequantised weight or a view of one, such as `.data` or a slice. A write to it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_subclass_functions():
            if func == _Tensor.data.__set__:
                refuse_edit()
            if func in _COPIERS:
                return func(args[0].as_subclass(torch.Tensor), *args[1:])
            given = [leaf for leaf in torch_internals.trees().tree_leaves((args, kwargs)) if isinstance(leaf, ReadOnly)]
            versions = [tensor._version for tensor in given]
            result = func(*args, **(kwargs or {}))
            if versions != [tensor._version for tensor in given]:
                refuse_edit()
            if func in (_Tensor.numpy, _Tensor.__array__):
                result.flags.writeable = False

            def guarded(x: torch.Tensor) -> torch.Tensor:
                is_plain = type(x) is torch.Tensor and x.layout == torch.strided
                shares = is_plain and any(x.untyped_storage() is tensor.untyped_storage() for tensor in given)
                return x.as_subclass(ReadOnly) if shares else x

            if isinstance(result, torch.Tensor):
                return guarded(result)
            return (
                torch_internals.trees().tree_map_only(torch.Tensor, guarded, result)
                if type(result) in (tuple, list)
                else result
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # how torch.nn.Parameter(layer.weight.data) ends: these floats are now its own
            self.__class__ = torch.nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)


class WeightView(torch.Tensor):
    """Answers for its shape, dtype and device with no work, and is a ReadOnly to everything else."""

    layer: Any
    _is_hf_initialized = True  # or Transformers' initialisers would write to it

    @staticmethod
    def __new__(cls: Any, layer: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        view = _Tensor._make_subclass(cls, torch.empty(shape, dtype=dtype, device="meta"))
        view.layer = layer
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DEVICE_QUERIES:
            return func(args[0].layer.weight_values)
        if func is _Tensor.data_ptr:
            raise NotImplementedError("a quantised layer's weight has no floats in memory: take its dequantized()")
        if func in _UNFREEZERS and (args[1] if len(args) > 1 else kwargs.get("requires_grad", True)):
            refuse_edit()
        if func in _OTHER_QUERIES or func in _UNFREEZERS:
            with torch_internals.without_subclass_functions():
                return func(*args, **kwargs)
        weight = args[1] if func is torch.nn.functional.linear and len(args) > 1 else None
        if isinstance(weight, cls) and hasattr(weight.layer, "multiply") and not weight.layer.transposed:
            return weight.layer.multiply(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        args, kwargs = torch_internals.trees().tree_map_only(cls, _read, (args, kwargs))
        return func(*args, **kwargs)


def _read(view: WeightView) -> ReadOnly:
    with torch.inference_mode(False):  # an inference tensor does not count its writes
        return view.layer.dequantized(view.dtype).as_subclass(ReadOnly)
