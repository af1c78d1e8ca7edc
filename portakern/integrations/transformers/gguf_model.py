"""A Transformers model from a GGUF file: built on `meta`, and then given one tensor at a time."""

from __future__ import annotations

import math
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor
from transformers.utils.logging import tqdm

from portakern.integrations.transformers import NAME, gguf_config, gguf_tokenizer
from portakern.nn import Int8Embedding, Int8Linear, conversion, experts, gguf_files, gguf_weights
from portakern.nn.gguf_files import Stored
from portakern.ops import checks
from portakern.weights import PackedWeight, packing

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_SLABS_IN_MODEL = 32  # repacking takes up to four bytes for each element of a slab, so an eighth of the model's size


class _Target(NamedTuple):
    """A module, and the file's tensor for each of its parameters, or for each role if it holds experts."""

    name: str
    sources: dict[str, str]
    holds_experts: bool


def load(
    path: str | os.PathLike[str], device: Any, dtype: torch.dtype | None, with_tokenizer: bool, *, packs: bool = True
) -> tuple[Any, Any]:
    """With `packs` off, the gguf package decodes every tensor, and the model is all Transformers' own."""
    if dtype is not None and dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")
    device, file = torch.empty(0, device=device).device, gguf_files.contents(path)
    try:
        config = gguf_config.config_of(file)
        config.update(gguf_tokenizer.token_ids(file.metadata))
        dtype = dtype or _default_dtype(file, device)
        with torch.device("meta"):
            attention = NAME if packs else "eager"  # "sdpa" leaves out Gemma 2's soft cap
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
        targets = _targets(model, file)
        _check_types(file.tensors)
        context = config.max_position_embeddings
        tokenizer = gguf_tokenizer.tokenizer_of(file.metadata, context) if with_tokenizer else None
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} cannot be loaded: {error}") from None

    packed = {name for target in targets if packs for name in _packable(model, target, file.tensors)}
    if packs:
        _warn_of_decoding({name: each for name, each in file.tensors.items() if name not in packed}, dtype)
    _make_buffers(model, device)
    _Filler(model, file, packed, device, dtype).fill(targets)
    model.generation_config = gguf_tokenizer.generation_config_of(file.metadata)
    return model.eval(), tokenizer


def _default_dtype(file: gguf_files.Contents, device: torch.device) -> torch.dtype:
    """One that leaves the float weights as they are."""
    sizes: Counter[str] = Counter()
    for name, tensor in file.tensors.items():
        if len(tensor.shape) > 1 and ".ffn_gate_inp." not in name:  # routers are always F32
            sizes[tensor.kind] += tensor.rows.nbytes
    if set(sizes) == {"F32"} or (device.type == "cpu" and not sizes["F16"] + sizes["BF16"]):
        return torch.float32
    overflows_fp16 = file.metadata["general.architecture"].startswith("gemma")
    return torch.float16 if sizes["F16"] > sizes["BF16"] and not overflows_fp16 else torch.bfloat16


def _targets(model: Any, file: gguf_files.Contents) -> list[_Target]:
    """Raises unless the file has just the model's tensors, in the right shapes."""
    gguf, architecture = gguf_files.gguf_package(), file.metadata["general.architecture"]
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    targets: list[_Target] = []
    shapes: dict[str, tuple[int, ...]] = {}
    for name, module in model.named_modules():
        if holds_experts := experts.is_float(module):
            down = names.get_name(f"{name}.down_proj")
            sources = {role: f"{down.replace('down', role)}.weight" for role in ("gate", "up", "down")}
            shapes |= {source: experts.shape_of(module, role) for role, source in sources.items()}
        else:
            own = "output" if module is model.get_output_embeddings() else names.get_name(name)  # Gemma 2's has none
            sources = {last: f"{own}.{last}" for last, _ in module.named_parameters(recurse=False)}
            shapes |= {source: tuple(getattr(module, last).shape) for last, source in sources.items()}
        targets += [_Target(name, sources, holds_experts)] if sources else []

    # A file may have biases for only some of the layers that one of the config's flags gives a bias.
    absent = {name for name in shapes if name not in file.tensors}
    optional = {name for name in absent if name.endswith(".bias") or name == _HEAD}
    for problem, wrong in (
        ("these tensors are not supported", file.tensors.keys() - shapes.keys() - {gguf_config.ROPE_FACTORS}),
        ("it lacks these tensors", absent - optional),
    ):
        if wrong:
            raise ValueError(f"{problem}: {', '.join(sorted(wrong)[:4])}{', ...' * (len(wrong) > 4)}")
    for name, tensor in file.tensors.items():
        if shapes.get(name, tensor.shape) != tensor.shape:
            raise ValueError(f"by its metadata, {name} must have shape {list(shapes[name])}, got {list(tensor.shape)}")
    return targets


def _check_types(tensors: Mapping[str, Stored]) -> None:
    for name, tensor in {each.kind: (name, each) for name, each in tensors.items()}.values():
        try:
            gguf_weights.decoded(tensor.rows[(0,) * (tensor.rows.ndim - 1)], tensor.kind, torch.float32, "cpu")
        except NotImplementedError:
            raise ValueError(f"{name} has type {tensor.kind}, which the gguf package cannot decode") from None


def _packable(model: Any, target: _Target, tensors: Mapping[str, Stored]) -> list[str]:
    """A module's experts stay packed only if all its tensors can."""
    if target.holds_experts:
        names = list(target.sources.values())
    elif isinstance(model.get_submodule(target.name), torch.nn.Linear | torch.nn.Embedding):
        names = [target.sources["weight"]]
    else:
        return []
    return names if all(name in tensors and tensors[name].kind in packing.TYPES for name in names) else []


def _warn_of_decoding(tensors: Mapping[str, Stored], dtype: torch.dtype) -> None:
    if decoded := [tensor for tensor in tensors.values() if tensor.kind not in gguf_weights.FLOATS]:
        before = sum(tensor.rows.nbytes for tensor in decoded) / 2**20
        after = sum(math.prod(tensor.shape) for tensor in decoded) * dtype.itemsize / 2**20
        warnings.warn(
            f"{len(decoded)} tensors of type {', '.join(sorted({tensor.kind for tensor in decoded}))} cannot stay "
            f"packed. As {dtype} they take {after:,.2f} MiB of memory, and {before:,.2f} MiB in the file",
            stacklevel=4,
        )


def _make_buffers(model: Any, device: torch.device) -> None:
    """Such as RoPE's frequencies, which no file holds."""
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device=device))
            model._init_weights(module)


class _Filler:
    def __init__(
        self, model: Any, file: gguf_files.Contents, packed: set[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.tensors, self.packed, self.device, self.dtype = model, file.tensors, packed, device, dtype
        self.nbytes = sum(tensor.rows.nbytes for tensor in file.tensors.values())
        # It undoes what llama.cpp's converter does: the order of the rows of q and k, and the 1 added to Gemma's norms.
        processor = TENSOR_PROCESSORS.get(file.metadata["general.architecture"], TensorProcessor)
        self.processor = processor(model.config.to_dict())

    def fill(self, targets: list[_Target]) -> None:
        nbytes = {name: tensor.rows.nbytes for name, tensor in self.tensors.items()}
        sizes = [sum(nbytes.get(name, 0) for name in target.sources.values()) for target in targets]
        with tqdm(total=sum(sizes), desc="Loading weights", unit="B", unit_scale=True) as progress:
            for target, size in zip(targets, sizes, strict=True):
                module = self.model.get_submodule(target.name)
                (self._fill_experts if target.holds_experts else self._fill_layer)(module, target)
                progress.update(size)

    def _fill_layer(self, module: Any, target: _Target) -> None:
        for last, source in sorted(target.sources.items()):  # the bias first, for a packed layer to take over
            if source in self.tensors:
                value = self._read(source)
            elif source == _HEAD:
                embedding = self.model.get_input_embeddings()
                value = embedding.int8_weight if _EMBEDDING in self.packed else embedding.weight
            else:
                value = torch.zeros_like(module.bias, device=self.device)
            if isinstance(value, PackedWeight):
                layer = Int8Embedding if isinstance(module, torch.nn.Embedding) else Int8Linear
                conversion.replace(self.model, target.name, layer.replacing(module, value))
            else:
                setattr(module, last, value if isinstance(value, torch.nn.Parameter) else torch.nn.Parameter(value))

    def _fill_experts(self, module: Any, target: _Target) -> None:
        gate, up, down = (self.tensors[source] for source in target.sources.values())
        if target.sources["down"] not in self.packed:
            module.down_proj = torch.nn.Parameter(self._decode(down))
            halves = [gguf_weights.decoded(each.rows, each.kind, self.dtype, "cpu") for each in (gate, up)]
            module.gate_up_proj = torch.nn.Parameter(torch.cat(halves, 1).to(self.device))
        elif gate.kind == up.kind:  # joined here, so that the device never holds them twice
            gate_up = gate._replace(rows=numpy.concatenate((gate.rows, up.rows), 1))
            experts.set_expert_weights(module, gate_up=self._pack(gate_up), down=self._pack(down))
        else:
            experts.set_expert_weights(module, gate=self._pack(gate), up=self._pack(up), down=self._pack(down))

    def _read(self, name: str) -> torch.Tensor | PackedWeight:
        tensor = self.tensors[name]
        if len(tensor.shape) == 1:
            values = gguf_weights.decoded(tensor.rows, tensor.kind, torch.float32, "cpu").numpy()
            return torch.tensor(self.processor.process(values, name).weights).to(self.device, self.dtype)
        stored_order = numpy.arange(tensor.shape[0])
        if (order := self.processor.process(stored_order, name).weights) is not stored_order:
            tensor = tensor._replace(rows=tensor.rows[order])
        return self._pack(tensor) if name in self.packed else self._decode(tensor)

    def _pack(self, tensor: Stored) -> PackedWeight:
        slab = min(self.nbytes // _SLABS_IN_MODEL, gguf_weights.SLAB_ELEMENTS)
        return gguf_weights.packed(tensor.rows, tensor.kind, self.device, slab)

    def _decode(self, tensor: Stored) -> torch.Tensor:
        return gguf_weights.decoded(tensor.rows, tensor.kind, self.dtype, self.device)
