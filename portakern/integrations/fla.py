"""Flash Linear Attention: `register()` makes it run our gated delta rule, and our inverse in its other delta rules."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from portakern.ops.checks import FLOATS
from portakern.ops.delta_rule import gated_delta_rule
from portakern.ops.delta_rule.tiles import LARGEST_HEAD
from portakern.ops.inverse import chunked_inverse

# Options of `chunk_gated_delta_rule` that change only how FLA gets its result.
_HINTS = {"cu_seqlens_cpu", "chunk_indices", "chunk_size", "disable_recompute", "use_graph", "max_num_seqs"}

_is_registered = False


def solve_tril(
    A: Any,
    cu_seqlens: Any = None,
    chunk_indices: Any = None,
    output_dtype: Any = torch.float,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Any:
    """FLA's `solve_tril`: (I + A)⁻¹ for each chunk of A, which is [B, T, H, C].

    Args:
        chunk_indices, use_graph: never needed: the chunks follow from `cu_seqlens`, on the device.
        output_dtype: None for A's.
        dot_precision, method: how FLA may trade accuracy for speed. Ours is always its one, fp32-grade way.
    """
    return chunked_inverse(A, layout="bsnd", cu_seqlens=cu_seqlens, out_dtype=output_dtype)


def chunk_gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float | None = None, initial_state: Any = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Any = None, *,
    use_gate_in_kernel: bool = False, A_log: Any = None, dt_bias: Any = None, **others: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """FLA's function of that name. It gives the result, and the last state or None."""
    if unknown := _unknown(others):
        raise NotImplementedError(f"portakern's gated delta rule cannot take {', '.join(unknown)}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("use_gate_in_kernel needs A_log")
        g = -A_log.float().exp() * torch.nn.functional.softplus(g.float() + (0 if dt_bias is None else dt_bias))
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * (2 if allow_neg_eigval else 1)
    if initial_state is not None:
        initial_state = (initial_state.mT if state_v_first else initial_state).float()
    result = gated_delta_rule(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, return_state=bool(output_final_state),
        normalize_qk=bool(use_qk_l2norm_in_kernel), cu_seqlens=cu_seqlens,
    )  # fmt: skip
    out, state = result if output_final_state else (result, None)
    return out, state.mT.contiguous() if state is not None and state_v_first else state


def register() -> None:
    """Adds a back end to FLA's dispatcher, so it reaches functions that were imported before, too."""
    global _is_registered
    try:
        backends = importlib.import_module("fla.backends")
        from fla import __version__ as version
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as their_rule
        from fla.ops.utils import solve_tril as their_solve_tril
    except ImportError as error:
        raise ImportError(
            f"this needs fla-core 0.6.0 to 0.6.2 and Triton: install portakern's `fla` extra ({error})"
        ) from error
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("FLA_DISABLE_BACKEND_DISPATCH=1 makes FLA ignore every back end: unset it")

    class Backend(backends.BaseBackend):  # type: ignore[name-defined]
        backend_type = "portakern"
        priority = 1
        chunk_gated_delta_rule = staticmethod(_by_name(their_rule, chunk_gated_delta_rule))
        chunk_gated_delta_rule_verifier = staticmethod(_by_name(their_rule, _verify))

        def is_enabled(self) -> bool:
            return _is_registered

    backends.register(their_solve_tril, backend=Backend)(solve_tril)
    backends.register("gated_delta_rule" if version == "0.6.0" else their_rule)(Backend)
    _is_registered = True


def unregister() -> None:
    """FLA runs its own kernels again."""
    global _is_registered
    _is_registered = False


def _by_name(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """FLA's later parameters have different places in different releases."""
    names = list(inspect.signature(theirs).parameters)
    return lambda *arguments, **options: ours(**dict(zip(names, arguments, strict=False)), **options)


def _unknown(options: dict[str, Any]) -> list[str]:
    return [name for name, value in options.items() if name not in _HINTS and value is not None and value is not False]


_PARAMETERS = inspect.signature(chunk_gated_delta_rule).parameters


def _verify(q: Any, k: Any, v: Any, **options: Any) -> tuple[bool, str | None]:
    """Whether we take the call, and if not, the reason for FLA's log. FLA then runs it."""
    if unknown := _unknown({name: value for name, value in options.items() if name not in _PARAMETERS}):
        return False, f"it cannot take {', '.join(unknown)}"
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOATS):
        return False, "q, k and v must have one dtype"
    if max(q.shape[-1], v.shape[-1]) > LARGEST_HEAD:
        return False, f"head sizes must be at most {LARGEST_HEAD}"
    return True, None
