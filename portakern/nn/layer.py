"""What all quantised layers share: a frozen weight that is moved, tied, saved and loaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from portakern.nn import checkpoint
from portakern.nn.weight_view import WeightView, refuse_edit
from portakern.ops.int8.linear import mode_for, tensors_of
from portakern.ops.int8.weight import by_block, check_block, check_weight
from portakern.weights import Int8Weight, PackedWeight, weight_of

_Weight = Int8Weight | PackedWeight
_Convert = Callable[[torch.Tensor], torch.Tensor]

# For a storage that Module.to has met: what converted it, which view of it that was, and the result.
_converted: weakref.WeakKeyDictionary[Any, tuple[Any, Any, weakref.ref[torch.Tensor]]] = weakref.WeakKeyDictionary()
# For a storage of int8 values: the list of errors of the last load_state_dict to fill it, which stands for that call.
_loaded: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


class QuantizedLayer(torch.nn.Module):
    """Holds an int8 or packed weight. docs/models.md describes its state_dict."""

    weight_values: torch.Tensor
    weight_scales: torch.Tensor
    # Empty. It has the dtype that casts ask for, and a column if the weight is rotated, so that the buffers alone
    # say what the weight is and nothing has to be read from the device.
    _like: torch.Tensor

    transposed = False  # whether `.weight` is [K, N], as a Conv1D's is
    guarded = True  # whether a model's state_dict gets checkpoint.guard() for this layer
    _captured = False
    _dimensions: ClassVar[tuple[str, ...]] = ("N", "K")
    _oldest_format: ClassVar[int] = 2  # that can express this kind of layer
    _own_attributes: tuple[str, ...] = (
        "activations",
        "block",
        "weight_block",
        "kind",
        "is_wide",
        "transposed",
        "guarded",
        "_captured",
    )

    def __init__(self, weight: _Weight, dtype: torch.dtype | None, activations: str | None, block: int = 128) -> None:
        super().__init__()
        tensors_of(weight)
        check_weight(weight, self._dimensions)
        check_block("block", block)
        self.activations, self.block = mode_for(weight, activations), block
        self.out_features, self.in_features = weight.shape[-2:]
        _, weight_block, _, self.kind, self.is_wide = weight.form
        self.weight_block = weight_block or None
        self.register_buffer(checkpoint.VALUES, weight.values)
        self.register_buffer(checkpoint.SCALES, by_block(weight.scales))
        like = torch.empty(0, int(weight.rotated), dtype=dtype, device=weight.device)
        self.register_buffer("_like", like, persistent=False)

    def _operands(self) -> tuple[torch.Tensor, torch.Tensor, bool]:
        """The values, the scales and whether they are rotated, for a call."""
        own: Any = self._buffers  # as attributes, they would take a tenth of the call's time
        values = own[checkpoint.VALUES]
        if not torch.compiler.is_compiling() and values.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured = True
        return values, own[checkpoint.SCALES], own["_like"].shape[1] > 0

    @property
    def _shape(self) -> tuple[int, ...]:
        return *self.weight_values.shape[:-2], self.out_features, self.in_features

    @property
    def rotated(self) -> bool:
        return self._like.shape[1] > 0

    @property
    def int8_weight(self) -> _Weight:
        return weight_of(self.weight_values, self.weight_scales, *self._format().of_weight)

    @property
    def weight(self) -> torch.Tensor:
        """For code that looks inside a layer. It is dequantised only if its values are used."""
        if torch.compiler.is_compiling():  # the compiler drops what is not used
            return self.dequantized()
        return WeightView(self, self._shape[::-1] if self.transposed else self._shape, self._like.dtype)

    def dequantized(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy of `.weight` that is an ordinary tensor."""
        matrix = self.int8_weight.dequantize().to(dtype or self._like.dtype)
        return matrix.T.contiguous() if self.transposed else matrix

    @property
    def weight_format(self) -> torch.Tensor:
        return self._format().encode(self._oldest_format)

    def _format(self) -> checkpoint.Format:
        return checkpoint.Format(
            self.in_features, self.weight_block, self.rotated, self.activations, self.block, self.kind, self.is_wide
        )

    def _take_on(self, form: checkpoint.Format) -> None:
        if form.in_features != self.in_features:
            raise ValueError(f"the weight's K must be {self.in_features}, got {form.in_features}")
        self.weight_block, self.activations, self.block = form.weight_block, form.activations, form.block
        self.kind, self.is_wide = form.kind, form.is_wide
        if form.rotated != self.rotated:
            self._like = self._like.new_empty(0, int(form.rotated))

    def __setattr__(self, name: str, value: Any) -> None:
        """torch.func.functional_call sets each entry of a state_dict, and afterwards what was there before."""
        if name == checkpoint.FORMAT:
            self._take_on(checkpoint.Format.decode(value))
        elif name != "weight":
            super().__setattr__(name, value)
        elif not checkpoint.is_guard(value) and not (isinstance(value, WeightView) and value.layer is self):
            refuse_edit()

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}" if self.kind else f"rotated={self.rotated}"

    def _apply(self, fn: _Convert, recurse: bool = True) -> Any:
        """torch would cast the scales, and would give tied layers a weight each."""
        weight = self.weight_values, self.weight_scales
        return super()._apply(lambda x: _move_once(fn, x) if any(x is part for part in weight) else fn(x), recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + checkpoint.SCALES] = destination[prefix + checkpoint.SCALES].contiguous()
        destination[prefix + checkpoint.FORMAT] = self.weight_format
        if prefix and self.guarded:
            destination[prefix + "weight"] = checkpoint.guard()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self.register_load_state_dict_pre_hook(
            QuantizedLayer._prepare_to_load
        ):  # so it runs after the user's hooks
            super()._load_from_state_dict(*arguments)

    def _prepare_to_load(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str],
        unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        """Takes on the stored format, and leaves the tensors for torch to copy. Nothing changes unless all is valid."""
        entries = {key: state.pop(prefix + key) for key in (*checkpoint.KEYS, "weight") if prefix + key in state}
        if not entries:
            missing.append(prefix + checkpoint.FORMAT)
            return
        try:
            if "weight" in entries and not checkpoint.is_guard(entries["weight"]):
                raise ValueError("this layer is int8: load float weights first, and quantise the model afterwards")
            weight, form = checkpoint.read(entries, self._shape)
            if metadata.get("assign_to_params_buffers", False):
                dtype = state.get(prefix + "bias", self._like).dtype
                self._like = torch.empty_like(self._like, dtype=dtype, device=weight.device)
                self.weight_values, self.weight_scales, self._captured = weight.values, weight.scales, False
            else:
                self._make_room(weight, errors)
            self._take_on(form)
            state.update({prefix + checkpoint.VALUES: weight.values, prefix + checkpoint.SCALES: weight.scales})
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix}weight: {error}")
            own = {**self._parameters, checkpoint.VALUES: self.weight_values, checkpoint.SCALES: self.weight_scales}
            state.update({prefix + key: tensor for key, tensor in own.items() if tensor is not None})

    def _make_room(self, weight: _Weight, call: list[str]) -> None:
        """Keeps the buffers, which a captured graph reads, if they can hold this weight."""
        values, scales = self.weight_values, self.weight_scales
        fits = weight.form == self._format().of_weight
        fits &= torch.is_inference_mode_enabled() or not values.is_inference()
        if fits and type(values) is torch.Tensor and not values.is_meta:
            if _loaded.get(values.untyped_storage()) is call:  # a tied layer has just filled them
                there = weight.to(values.device)
                fits = torch.equal(there.values, values) and torch.equal(there.scales, scales)
            _loaded[values.untyped_storage()] = call
        if fits:
            return
        if self._captured:
            raise ValueError(
                "it does not fit the buffers that a captured graph reads: load it with assign=True, and capture again"
            )
        self.weight_values = torch.empty_like(weight.values, device=values.device)
        self.weight_scales = torch.empty_like(weight.scales, device=values.device)


def _move(convert: _Convert, tensor: torch.Tensor) -> torch.Tensor:
    """What `convert` does to it, but for a cast."""
    bits = tensor.view(torch.int32) if tensor.is_floating_point() else tensor
    result = convert(bits)
    if result.dtype != bits.dtype:  # Module.type casts integers too
        return tensor.to(result.device)
    return tensor if result is bits else result.view(tensor.dtype)


def _move_once(convert: _Convert, tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:  # it may have no storage
        return _move(convert, tensor)
    storage, view = tensor.untyped_storage(), (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
    earlier = _converted.get(storage)
    if earlier and earlier[0] is convert and earlier[1] == view and (result := earlier[2]()) is not None:
        return result
    result = _move(convert, tensor)
    if result is not tensor:
        _converted[storage] = convert, view, weakref.ref(result)
    return result
