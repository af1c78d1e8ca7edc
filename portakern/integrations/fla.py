"""Flash Linear Attention: `register()` makes its chunked delta rules run `pk.chunked_inverse`."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from typing import Any

import torch

from portakern.ops.inverse import chunked_inverse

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


def register() -> None:
    """Adds a back end to FLA's dispatcher, so it reaches functions that were imported before, too."""
    global _is_registered
    try:
        backends = importlib.import_module("fla.backends")
        from fla.ops.gated_delta_rule.backends.flash_qla import FlashQLABackend
        from fla.ops.utils import solve_tril as their_solve_tril

        fused_step, weights_and_values = _gated_delta_steps()
    except ImportError as error:
        raise ImportError(
            f"this needs fla-core 0.6.0 to 0.6.2 and Triton: install portakern's `fla` extra ({error})"
        ) from error
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("FLA_DISABLE_BACKEND_DISPATCH=1 makes FLA ignore every back end: unset it")
    if FlashQLABackend.is_available() and FlashQLABackend().is_enabled():
        advice = "FLA prefers FlashQLA, which has its own inverse, for the calls that it takes: set FLA_FLASH_QLA=0"
        warnings.warn(advice, stacklevel=2)

    class Backend(backends.BaseBackend):  # type: ignore[name-defined]
        backend_type = "portakern"
        priority = 1
        chunk_gated_delta_rule_fwd_intra = staticmethod(functools.partial(_gated_delta_chunks, weights_and_values))

        def is_enabled(self) -> bool:
            return _is_registered

    backends.register(their_solve_tril, backend=Backend)(solve_tril)
    backends.register(fused_step)(Backend)
    _is_registered = True


def unregister() -> None:
    """FLA runs its own inverse again."""
    global _is_registered
    _is_registered = False


def _gated_delta_steps() -> tuple[Any, Any]:
    """What FLA's dispatcher knows the fused step by, and the step that follows the inverse."""
    import fla

    if fla.__version__ == "0.6.0":
        from fla.ops.gated_delta_rule.wy_fast import recompute_w_u_fwd

        return "gated_delta_rule", recompute_w_u_fwd
    from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
    from fla.ops.gated_delta_rule.chunk_fwd_wy import chunk_gated_delta_rule_fwd_wy

    return chunk_gated_delta_rule_fwd_intra, chunk_gated_delta_rule_fwd_wy


def _gated_delta_chunks(
    weights_and_values: Any,
    k: Any,
    v: Any,
    g: Any = None,
    beta: Any = None,
    cu_seqlens: Any = None,
    chunk_size: int = 64,
    chunk_indices: Any = None,
    **options: Any,
) -> tuple[Any, Any, Any]:
    """In place of a step that fuses the keys' products with an inverse of its own, and never calls `solve_tril`."""
    from fla.ops.common.chunk_scaled_dot_kkt import chunk_scaled_dot_kkt_fwd

    if chunk_size not in (16, 32, 64):  # as FLA's other steps need
        raise ValueError(f"chunk_size must be 16, 32 or 64, got {chunk_size}")
    shared = {"k": k, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "chunk_indices": chunk_indices, **options}
    products = chunk_scaled_dot_kkt_fwd(**shared, chunk_size=chunk_size, output_dtype=torch.float32)
    inverse = solve_tril(products, cu_seqlens, output_dtype=k.dtype)
    w, u = weights_and_values(**shared, v=v, A=inverse)
    return w, u, inverse
