"""Notes each call in the file that PORTAKERN_RECORD names, for `portakern cache warm`.

The variable is read once, on import. Without it nothing is wrapped, so calls cost what they did.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch

from portakern.runtime import records, settings, torch_internals

VARIABLE = "PORTAKERN_RECORD"
CONFIG = ("lowering", "async_copy", "shared_limit")  # the settings that choose a GPU's kernels

_Method = TypeVar("_Method")

_writer = records.Writer(Path(os.environ[VARIABLE]).expanduser().absolute()) if os.environ.get(VARIABLE) else None
_is_paused = ContextVar("portakern_recording_is_paused", default=False)

IS_ON = _writer is not None


@contextmanager
def paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def of_op(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps what runs torch.ops.portakern.<name>, or its fake."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        with paused():  # the op's own kernels differ from target to target
            result = function(*args, **kwargs)
        names = torch_internals.argument_types(getattr(torch.ops.portakern, name).default)
        given = dict(zip(names, args, strict=False), **kwargs)
        if not any(map(_is_symbolic, given.values())):  # the compiled graph will make the call, with true sizes
            _note(name, {key: _described(value) for key, value in given.items() if value is not None})
        return result

    return recorded if IS_ON else function


def of_kernel(when_only_described: Any) -> Callable[[_Method], _Method]:
    """Wraps a method of `pk.Kernel`. On tensors that have no values, it then only notes the kernel."""

    def wrap(method: Any) -> Any:
        @functools.wraps(method)
        def recorded(kernel: Any, /, *args: Any, **options: Any) -> Any:
            is_described = any(isinstance(x, torch.Tensor) and _has_no_values(x) for x in (*args, *options.values()))
            result = when_only_described if is_described else method(kernel, *args, **options)
            _note(kernel.name, kernel.defines, kernel.source)
            return result

        return recorded if IS_ON else method

    return wrap


def _note(name: str, arguments: dict[str, Any], source: str | None = None) -> None:
    chosen = settings.current().settings
    if _writer is None or _is_paused.get() or chosen.device is not None:
        return
    # What nobody chose is left to the environment of `warm`.
    usual = (settings.Settings(), settings.from_environment().settings)
    config = {key: vars(chosen)[key] for key in CONFIG if any(vars(chosen)[key] != vars(x)[key] for x in usual)}
    switches = settings.allows_tf32(), torch.are_deterministic_algorithms_enabled()
    _writer.add(records.Call(name, arguments, config, *switches, source))


def _has_no_values(x: torch.Tensor) -> bool:
    """A fake tensor names a real device, but its storage does not."""
    return x.layout == torch.strided and x.untyped_storage().device.type == "meta"


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        value = [*value.shape, *value.stride(), value.storage_offset()]
    if isinstance(value, (list, tuple)):
        return any(map(_is_symbolic, value))
    return isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))


def _described(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_described(part) for part in value]
    if not isinstance(value, torch.Tensor):
        return value
    address = int(value.storage_offset()) * value.itemsize if _has_no_values(value) else value.data_ptr()
    return records.Layout(value.dtype, list(value.shape), list(value.stride()), address % records.ALIGNMENT_BYTES)
