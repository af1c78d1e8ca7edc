"""`fuse_loss`: a model's `labels=` goes through `linear_cross_entropy`, and its logits are never made."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from portakern.integrations.transformers import saving
from portakern.integrations.transformers.deferred import Deferred, Hidden, UnmatchedError, refuse
from portakern.nn import Int8Linear
from portakern.ops.softmax import linear_cross_entropy

_running = threading.local()  # `call`, while a fused forward pass runs in this thread


def fuse(module: torch.nn.Module) -> None:
    model = next(saving.outermost(module), None) if isinstance(module, torch.nn.Module) else None
    if model is None:
        raise TypeError(f"model must be a Transformers model, or wrap one, got {type(module).__name__}")
    if hasattr(inspect.unwrap(model.forward), "fuses_loss"):
        return
    # It replaces `forward`, since PEFT calls that and so passes any hooks by.
    forward, own = _fused_forward(inspect.signature(model.forward)), vars(model).get("forward")
    _rehearse(model)
    model._unfused_forward, model.forward = own, types.MethodType(forward, model)
    model._replicate_for_data_parallel = types.MethodType(_replica, model)


def _replica(model: Any) -> Any:
    """`DataParallel`, which `Trainer` uses on several GPUs, would give each replica the first one's `forward`."""
    replica = type(model)._replicate_for_data_parallel(model)
    replica.forward = types.MethodType(model.forward.__func__, replica)
    return replica


def _fused_forward(signature: inspect.Signature) -> Callable[..., Any]:
    """It holds no model, so that a copy's is its own."""
    if "labels" not in signature.parameters:
        refuse("it takes no labels")
    labels_at = list(signature.parameters).index("labels")

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        unfused = model._unfused_forward or functools.partial(type(model).forward, model)
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        if labels is None or not model.training:
            return unfused(*args, **kwargs)
        output = _deferring(_Call(_head(model), linear_cross_entropy), unfused, *args, **kwargs)
        if isinstance(output, ModelOutput):
            return type(output)(**{name: value for name, value in output.items() if not isinstance(value, Deferred)})
        return tuple(None if isinstance(value, Deferred) else value for value in output)

    # `Trainer` and `generate` read the signature. Accelerate would follow a `__wrapped__`, and drop this function.
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
    vars(forward).update(__signature__=signature.replace(parameters=parameters), fuses_loss=True)
    return forward


class _Call:
    """One forward pass."""

    def __init__(self, head: torch.nn.Module, loss: Callable[..., torch.Tensor]) -> None:
        self.head, self._loss, self.has_loss = head, loss, False

    def loss(self, *args: Any, **options: Any) -> torch.Tensor:
        self.has_loss = True
        return self._loss(*args, **options)


def _defer(head: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = getattr(_running, "call", None)
    return (Hidden(args[0], call.loss), *args[1:]) if call is not None and call.head is head else None


def _deferring(call: _Call, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, _running.call = getattr(_running, "call", None), call
    try:
        output = forward(*args, **kwargs)
    finally:
        _running.call = outer
    if not call.has_loss:
        refuse("it is not the cross-entropy of its head's logits")
    return output


def _head(model: PreTrainedModel) -> torch.nn.Module:
    """It is looked for at each call, since PEFT and `resize_token_embeddings` replace it."""
    head = model.get_output_embeddings()
    parts = [] if head is None else list(head.modules())
    if any(isinstance(part, Int8Linear) for part in parts):
        refuse("its head is quantised, and must be in floats")
    if not any(isinstance(part, torch.nn.Linear) for part in parts):
        refuse("`get_output_embeddings()` gives no linear layer")
    if any(part._forward_hooks or part._backward_hooks or part._backward_pre_hooks for part in parts):
        refuse("its head has hooks, which need the logits. A head that is sharded by itself has such hooks")
    if _defer not in head._forward_pre_hooks.values():
        head.register_forward_pre_hook(_defer)
    return head


def _rehearse(model: PreTrainedModel) -> None:
    """Runs the model from its last hidden states on, so that a refusal comes now and not at the first step."""
    call = _Call(_head(model), lambda x, *_, **options: x.new_zeros(()))
    linear = next(part for part in call.head.modules() if isinstance(part, torch.nn.Linear))
    states = torch.zeros(1, 2, linear.in_features, dtype=linear.weight.dtype, device=linear.weight.device)
    ids = torch.zeros(1, 2, dtype=torch.int64, device=states.device)
    try:
        with torch.no_grad(), _without_bodies(model, call.head, states):
            _deferring(call, model.forward, input_ids=ids, labels=ids)
    except UnmatchedError:
        raise
    except Exception:  # it needs more than two tokens and their states. Every step makes the same checks
        return


class _Body(torch.nn.Module):
    """Stands in for a model within the model. It runs nothing, and its output has only the last hidden states."""

    def __init__(self, real: PreTrainedModel, states: torch.Tensor) -> None:
        super().__init__()
        vars(self).update(real=real, states=states)

    def forward(self, *args: Any, **kwargs: Any) -> _LastStates:
        return _LastStates(self.states)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.real, name)
        return _Body(value, self.states) if isinstance(value, PreTrainedModel) else value


class _LastStates:
    def __init__(self, states: torch.Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@contextlib.contextmanager
def _without_bodies(model: PreTrainedModel, head: torch.nn.Module, states: torch.Tensor) -> Iterator[None]:
    inner = ((name, child) for name, child in model.named_children() if isinstance(child, PreTrainedModel))
    bodies = {name: child for name, child in inner if head not in child.modules()}
    for name, body in bodies.items():
        setattr(model, name, _Body(body, states))
    try:
        yield
    finally:
        for name, body in bodies.items():
            setattr(model, name, body)
