"""Proctor, a penalty on favouring the same wrong tokens all along a sequence (reference v1)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.errors import UserError


def compute_penalty(x: Any) -> Tensor:
    """Return the mean penalty of the `LossInput` `x`. This is the built-in loss `proctor`."""
    return compute_concentration(x.logits.softmax(-1), x.targets).mean()


def proctor_loss(
    logits: Tensor,  # (batch, positions, vocabulary)
    targets: Tensor,  # (batch, positions) token ids
    padding: int | None = None,
) -> Tensor:
    """Return the Proctor objective, reference v1: mean cross-entropy plus the mean penalty.

    It is computed in float32, or in float64 if the logits are. v1 has no masks, so an ignored
    target (any id outside the vocabulary, such as −100) is refused, and so is the id `padding`.
    """
    if logits.ndim != 3 or targets.shape != logits.shape[:2] or not logits.numel():
        raise UserError(
            f"logits of shape {tuple(logits.shape)} and targets of shape {tuple(targets.shape)} "
            "should be (batch, positions, vocabulary) and (batch, positions), and not empty"
        )
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise UserError(f"the targets are of type {targets.dtype}; Proctor needs token ids")
    targets = targets.long()
    is_masked = (targets < 0) | (targets >= logits.shape[2])
    masked = targets[is_masked if padding is None else is_masked | (targets == padding)]
    if len(masked):
        raise UserError(
            f"the target {int(masked[0])} is padding, ignored or outside the vocabulary; Proctor "
            "v1 takes only whole, unpadded sequences of one length"
        )
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    penalties = compute_concentration(log_probs.exp(), targets)
    return F.nll_loss(log_probs.flatten(0, 1), targets.flatten()) + penalties.mean()


def compute_concentration(probs: Tensor, targets: Tensor) -> Tensor:  # (batch,)
    """Return how unevenly each sequence spreads its mass over the wrong tokens."""
    _, positions, vocabulary = probs.shape
    is_wrong = targets[..., None] != torch.arange(vocabulary, device=targets.device)
    wrong_counts = is_wrong.to(probs.dtype).sum(1)
    pressure = probs.where(is_wrong, 0).sum(1) / wrong_counts.clamp(min=1)  # (batch, vocabulary)
    is_counted = wrong_counts > 0
    mean = pressure.sum(1, keepdim=True) / is_counted.sum(1, keepdim=True).clamp(min=1)
    return positions * (pressure - mean).where(is_counted, 0).square().sum(1)
