"""The gated delta rule in plain PyTorch.

In float64 it is the recurrence, a token at a time. In any other dtype it is the chunked form that models train with:
products in that dtype, and an fp32 state.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from portakern.runtime import arrays

_CHUNK = 64


@arrays.accepted
def gated_delta_rule(
    q: Any, k: Any, v: Any, g: Any, beta: Any, *, scale: float | None = None, initial_state: Any = None,
    return_state: bool = False, normalize_qk: bool = False, cu_seqlens: Any = None,
) -> Any:  # fmt: skip
    (B, T, H, Dv), D, wide = v.shape, q.shape[3], torch.promote_types(v.dtype, torch.float32)
    spans = [(0, T)] if cu_seqlens is None else list(itertools.pairwise(cu_seqlens.clamp(0, T).tolist()))
    # These are zeros whatever the inputs hold, and keep the results in the graph where there are no tokens.
    out = v.masked_fill(torch.tensor(True, device=v.device), 0)
    if initial_state is None:
        initial_state = out.sum().to(wide).expand(B * len(spans), H, D, Dv)
    scale = max(D, 1) ** -0.5 if scale is None else scale
    g = torch.zeros_like(beta) if g is None else g
    advance, step = (_token, 1) if v.dtype == torch.float64 else (_chunk, _CHUNK)

    def keys(x: torch.Tensor) -> torch.Tensor:
        if normalize_qk:
            x = (x.to(wide) * (x.to(wide).square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
        return x.repeat_interleave(H // max(x.shape[2], 1), 2)

    states = [initial_state[:0]]
    for n, (begin, end) in enumerate(spans):
        state, rows = initial_state[n * B : (n + 1) * B].to(wide), slice(begin, end)
        inputs = (keys(q[:, rows]), keys(k[:, rows]), v[:, rows], g[:, rows].to(wide), beta[:, rows].to(wide))
        outs = []
        for piece in zip(*(x.transpose(1, 2).split(step, 2) for x in inputs), strict=True) if end > begin else ():
            result, state = advance(state, *piece)
            outs.append((scale * result).to(v.dtype))
        if outs:
            out[:, rows] = torch.cat(outs, 2).transpose(1, 2)
        states.append(state)
    return (out, torch.cat(states)) if return_state else out


def _token(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The state is [B, H, D, Dv], and the others have one row."""
    state = g.exp()[..., None] * state
    state = state + k.mT @ (beta[..., None] * (v - k @ state))
    return q @ state, state


def _chunk(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[torch.Tensor, torch.Tensor]:
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a.to(v.dtype) @ b.to(v.dtype)).to(state.dtype)

    total = g.clamp(min=-110).cumsum(-1)[..., None]  # exp(-110) is already zero
    identity = torch.eye(g.shape[-1], dtype=state.dtype, device=g.device)
    decay = (total - total.mT).tril().exp().tril()
    pairs = (beta[..., None] * decay * product(k, k.mT)).tril(-1)
    inverse = torch.linalg.solve_triangular(identity + pairs, identity, upper=False)
    written = product(inverse, beta[..., None] * (v - total.exp() * product(k, state)))
    out = total.exp() * product(q, state) + product(decay * product(q, k.mT), written)
    last = total[..., -1:, :]
    return out, last.exp() * state + product(k.mT, (last - total).exp() * written)
