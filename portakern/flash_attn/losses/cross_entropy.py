"""flash-attn's loss module, on `pk.cross_entropy`."""

from __future__ import annotations

from typing import Any

import torch

from portakern.ops.softmax import cross_entropy


class CrossEntropyLoss(torch.nn.Module):
    """With `lse_square_scale`, that many times each row's squared log-sum-exp is added: the z-loss.

    `inplace_backward` and `precomputed_lse` only save work there, and are never needed.
    """

    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, logit_scale: float = 1.0,
        lse_square_scale: float = 0.0, inplace_backward: bool = False, process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        if process_group is not None and torch.distributed.get_world_size(process_group) > 1:
            raise NotImplementedError("classes cannot be split over a process_group: gather the logits first")
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale, self.return_z_loss = logit_scale, lse_square_scale, return_z_loss

    def forward(self, input: torch.Tensor, target: torch.Tensor, precomputed_lse: torch.Tensor | None = None) -> Any:
        # In 16 bits the scaled logits would be rounded, and so would each term of their gradient.
        logits = input if self.logit_scale == 1 and not self.lse_square_scale else input.float() * self.logit_scale
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        loss = cross_entropy(logits, target, reduction=self.reduction, **options)
        z_loss = torch.zeros_like(loss)
        if self.lse_square_scale:
            counts, best = target != self.ignore_index, logits.max(1)
            lse = cross_entropy(logits, best.indices, reduction="none") + best.values
            z_loss = (self.lse_square_scale * lse.square()).where(counts, 0)
            if self.reduction != "none":
                z_loss = z_loss.sum() / (counts.sum() if self.reduction == "mean" else 1)
            loss = loss + z_loss
        return (loss, z_loss.detach()) if self.return_z_loss else loss
