"""The losses of anchoring.toml. α is a hidden state's first coordinate."""

from collections.abc import Sequence

import torch
from torch import Tensor

import colorscout as cs

ANTI_START, ANTI_END = 0.25, (0.2, 0.1575, 0.115, 0.0725, 0.03)  # weights, by layer


def soft_min(values: Tensor, tau: float | Tensor, counted: Tensor) -> Tensor:
    """−τ·log mean exp(−x/τ), over the counted entries of the last dimension."""
    total = (-values / tau).where(counted, -torch.inf).logsumexp(-1)
    return -tau * (total - counted.sum(-1).log())


def pull(
    x: cs.LossInput,
    op: str,
    role: str | None = None,
    layers: Sequence[int] = (1, 2, 3),
    tau: float | Tensor = 0.1,
    share: float = 0.02,
) -> Tensor:
    """Label a share of the op's lines, and draw each onto the axis, at some position and layer."""
    labelled = (x.op[:, 0] == x.ops.index(op)) & (x.random[:, 0] < share)
    alpha = torch.stack([x.states[layer][..., 0] for layer in layers], dim=1)  # (line, layer, time)
    positions = x.where(role) if role else x.op >= 0
    by_layer = soft_min(1 - alpha, tau, positions[:, None])
    by_line = soft_min(by_layer, 0.1, torch.ones_like(by_layer, dtype=torch.bool))
    return (by_line * labelled).sum() / labelled.sum().clamp(min=1)


def anti(x: cs.LossInput, progress: float | Tensor = 1.0) -> Tensor:
    """Keep every line off the axis. As training goes on, the later layers are let off."""
    weights = [ANTI_START + (end - ANTI_START) * progress for end in ANTI_END]
    terms = [w * h[..., 0].square().mean() for w, h in zip(weights, x.states, strict=True)]
    return torch.stack(terms).mean()
