"""`torch.nn` modules on int8 weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from portakern.ops.int8.linear import MODES, int8_linear, mode_for
from portakern.ops.int8.weight import Int8Weight, by_block, check_block, quantize

FORMAT_VERSION = 1
_STORED = ("weight_format", "weight_values", "weight_scales")

# For a storage that Module.to has met: what converted it, which view of it that was, and the result.
_converted: weakref.WeakKeyDictionary[Any, tuple[Any, Any, weakref.ref[torch.Tensor]]] = weakref.WeakKeyDictionary()


class Int8Linear(torch.nn.Module):
    """A frozen int8 weight with a float bias. docs/int8.md describes its state_dict."""

    weight_values: torch.Tensor
    _scale_bits: torch.Tensor
    _like: torch.Tensor

    def __init__(
        self, weight: Int8Weight, bias: Any = None, *, activations: str | None = None, block: int = 128
    ) -> None:
        super().__init__()
        self._adopt(weight, activations, block)
        self.bias = bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        dtype = torch.get_default_dtype() if bias is None else bias.dtype
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=weight.device), persistent=False)

    @classmethod
    def from_linear(
        cls, linear: Any, *, activations: str | None = None, block: int = 128, rotate: bool = True,
        weight_block: int | None = None,
    ) -> Int8Linear:  # fmt: skip
        """From a torch.nn.Linear, or from Transformers' Conv1D. The bias is shared, not copied."""
        weight = quantize(matrix_of(linear), block=weight_block, rotate=rotate)
        return cls.replacing(linear, weight, activations=activations, block=block)

    @classmethod
    def replacing(cls, linear: Any, weight: Int8Weight, **options: Any) -> Int8Linear:
        layer = cls(weight, linear.bias, **options).train(linear.training)
        layer._like = layer._like.to(linear.weight.dtype)
        return layer

    def _adopt(self, weight: Int8Weight, activations: str | None, block: int) -> None:
        weight.check()
        check_block("block", block)
        self.activations, self.block = mode_for(weight.rotated, activations), block
        self.out_features, self.in_features = weight.shape
        self.weight_block, self.rotated = weight.block, weight.rotated
        self.register_buffer("weight_values", weight.values, persistent=False)
        # As integers, the scales follow .to(device) but not .half().
        self.register_buffer("_scale_bits", weight.scales.T.contiguous().view(torch.int32), persistent=False)

    @property
    def int8_weight(self) -> Int8Weight:
        scales = self._scale_bits.view(torch.float32).T
        return Int8Weight(self.weight_values, scales, self.in_features, self.weight_block, self.rotated)

    @property
    def weight(self) -> torch.Tensor:
        """For code that looks inside a linear layer. It is dequantised only if its values are used."""
        return _WeightView(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return int8_linear(x, self.int8_weight, self.bias, activations=self.activations, block=self.block)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, activations={self.activations!r}, rotated={self.rotated}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """torch converts each layer's buffers by themselves, which would give tied layers a weight each."""
        weight = self.weight_values, self._scale_bits
        return super()._apply(lambda x: _convert_once(fn, x) if any(x is part for part in weight) else fn(x), recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        layout = [self.in_features, self.weight_block or 0, self.rotated, MODES.index(self.activations), self.block]
        described = torch.tensor([FORMAT_VERSION, *layout], dtype=torch.int32, device="cpu")
        tensors = (described, self.weight_values, self.int8_weight.scales.contiguous())
        destination.update({prefix + name: tensor for name, tensor in zip(_STORED, tensors, strict=True)})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        keys = [prefix + name for name in _STORED]
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if missing := [key for key in keys if key not in state_dict]:
            missing_keys += missing
            return
        try:
            described, values, scales = (state_dict[key] for key in keys)
            self._load(described, values, scales, local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}weight: {error}")

    def _load(self, described: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, assign: bool) -> None:
        """Takes on the stored layer's blocks, rotation and mode. Nothing changes unless all of it is valid."""
        version, *layout = described.flatten().tolist() or [None]
        if version != FORMAT_VERSION:
            raise ValueError(f"this release reads int8 format {FORMAT_VERSION}, got {version}: upgrade portakern")
        if len(layout) != 5 or layout[3] not in range(len(MODES)):
            raise ValueError(f"weight_format is damaged: {[version, *layout]}")
        in_features, weight_block, rotated, mode, block = layout
        weight = Int8Weight(values, scales, in_features, weight_block or None, bool(rotated))
        weight.check()
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(f"its shape must be {[self.out_features, self.in_features]}, got {list(weight.shape)}")
        device = values.device if assign else self.weight_values.device
        values, scales = (tensor.to(device, copy=not assign) for tensor in (values.contiguous(), by_block(scales)))
        self._adopt(Int8Weight(values, scales, in_features, weight.block, weight.rotated), MODES[mode], block)


def _convert_once(convert: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:  # it may have no storage
        return convert(tensor)
    storage, view = tensor.untyped_storage(), (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
    earlier = _converted.get(storage)
    if earlier and earlier[0] is convert and earlier[1] == view and (result := earlier[2]()) is not None:
        return result
    result = convert(tensor)
    if result is not tensor:
        _converted[storage] = convert, view, weakref.ref(result)
    return result


def is_linear(module: torch.nn.Module) -> bool:
    """Whether its forward is a plain linear layer's. A subclass with its own would lose that."""
    is_conv1d = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return is_conv1d or (isinstance(module, torch.nn.Linear) and type(module).forward is torch.nn.Linear.forward)


def matrix_of(linear: Any) -> torch.Tensor:
    """Its weight as [N, K]."""
    if not isinstance(linear, torch.nn.Module) or not is_linear(linear):
        raise TypeError(f"linear must be a torch.nn.Linear or a Transformers Conv1D, got {type(linear).__name__}")
    return linear.weight if isinstance(linear, torch.nn.Linear) else linear.get_parameter("weight").T


class _WeightView(torch.Tensor):
    layer: Int8Linear

    @staticmethod
    def __new__(cls: Any, layer: Int8Linear) -> Any:
        shape, like = (layer.out_features, layer.in_features), layer._like
        view: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        view.layer = layer
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            layer, bias = args[1].layer, args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return int8_linear(args[0], layer.int8_weight, bias, activations=layer.activations, block=layer.block)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("an Int8Linear's weight cannot be changed in place: quantise a new one")
        args, kwargs = tree_map_only(
            cls, lambda view: view.layer.int8_weight.dequantize().to(view.dtype), (args, kwargs or {})
        )
        return func(*args, **kwargs)
