"""The gated delta rule three ways: token by token, a chunk at a time on portakern's inverse, and as one fused op.

    S_t = g_t S_(t-1) + k_t u_tᵀ,   u_t = beta_t (v_t - g_t S_(t-1)ᵀ k_t),   o_t = S_tᵀ q_t

Each update u_t depends on the earlier ones in its chunk through a unit triangular system, which the inverse solves.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, pad

import portakern as pk


def recurrent(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor) -> Tensor:
    """q, k and v are [B, H, T, D]; log_gate and beta are [B, H, T]."""
    state, outputs = q.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[2]):
        query, key, value = (x[:, :, t, None] for x in (q, k, v))
        state = state * log_gate[:, :, t, None, None].exp()
        state = state + key.mT @ (beta[:, :, t, None, None] * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 2)


def chunked(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, C: int = 64) -> Tensor:
    T = q.shape[2]
    q, k, v, log_gate, beta = (
        pad(x, (0, 0, 0, -T % C)).unflatten(2, (-1, C)) for x in (q, k, v, log_gate[..., None], beta[..., None])
    )
    decay = log_gate.cumsum(-2)  # since the chunk began
    between = (decay - decay.mT).tril().exp().tril()
    inverse = pk.chunked_inverse(beta * (k @ k.mT) * between)
    written, erased = inverse @ (beta * v), inverse @ (beta * decay.exp() * k)

    state, outputs = q.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
    for n in range(q.shape[2]):
        query, key, since = q[:, :, n], k[:, :, n], decay[:, :, n]
        updates = written[:, :, n] - erased[:, :, n] @ state
        outputs.append(query * since.exp() @ state + (query @ key.mT * between[:, :, n]) @ updates)
        state = state * since[:, :, -1:].exp() + (key * (since[:, :, -1:] - since).exp()).mT @ updates
    return torch.cat(outputs, 2)[:, :, :T]


def fused(*inputs: Tensor) -> Tensor:
    """The op has tokens before heads."""
    return pk.gated_delta_rule(*(x.transpose(1, 2) for x in inputs), scale=1.0).transpose(1, 2)


def make_inputs(device: torch.device | str, B: int = 2, H: int = 2, T: int = 200, D: int = 32) -> list[Tensor]:
    """Keys that are much alike and gates near one, as in a trained model, make the triangles far from trivial."""
    q, k, v = torch.randn(3, B, H, T, D, device=device)
    log_gate, beta = torch.randn(2, B, H, T, device=device)
    return [normalize(q, dim=-1), normalize(k + 2, dim=-1), v, logsigmoid(log_gate + 4), (beta + 2).sigmoid()]


if __name__ == "__main__":
    inputs = make_inputs("cuda" if torch.cuda.is_available() else "cpu")
    truth = recurrent(*(x.double() for x in inputs))
    for method in (recurrent, chunked, fused):
        print(f"{method.__name__:9} in fp32: largest error {(method(*inputs) - truth).abs().max():.1e}")
