"""Softmax, log-softmax and the cross-entropies in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from portakern.runtime import arrays


@arrays.accepted
def softmax(
    x: Any, dim: int = -1, dtype: Any = None, *, scale: float = 1.0, causal: bool = False, mask: Any = None
) -> Any:
    x = x.to(dtype or x.dtype)
    scores, hidden = x * scale, torch.tensor(False, device=x.device)
    if causal:
        queries, keys = x.shape[-2:]
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores, hidden = scores + mask, hidden | (mask == -torch.inf)
    sees_nothing = hidden.expand(x.shape).all(dim, keepdim=True)
    weights = _below_top(scores.masked_fill(hidden, -torch.inf).masked_fill(sees_nothing, 0), dim).to(x.dtype).exp()
    return (weights / weights.sum(dim, keepdim=True)).masked_fill(hidden, 0)


@arrays.accepted
def log_softmax(x: Any, dim: int = -1, dtype: Any = None) -> Any:
    gaps = _below_top(x.to(dtype or x.dtype), dim)
    return gaps - gaps.exp().sum(dim, keepdim=True).log()


@arrays.accepted
def cross_entropy(
    logits: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Any:
    target = target.long()
    counts, known = target != ignore_index, (target >= 0) & (target < logits.shape[1])
    surprises = -log_softmax(logits.masked_fill(~counts[:, None], 0))
    surprises = surprises.to(torch.promote_types(logits.dtype, torch.float32))
    losses = surprises.gather(1, (target * known)[:, None])[:, 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprises.mean(1)
    losses = (losses * torch.where(counts & ~known, torch.nan, 1)).masked_fill(~counts, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


@arrays.accepted
def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    bias: Any = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    logits = x.masked_fill((target.long() == ignore_index)[:, None], 0) @ weight.T
    if bias is not None:
        logits = (logits + bias).to(logits.dtype)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return cross_entropy(logits, target, **options)


def _below_top(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.detach().amax(dim, keepdim=True) if x.numel() else x
