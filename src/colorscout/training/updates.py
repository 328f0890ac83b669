"""Update rules. Each converts the gradients of a stack of weights to a direction to move in.

A rule changes the tensors of its `state` in place, and gets the step as a tensor.
"""

from typing import Protocol

import torch
from torch import Tensor

EPSILON = 1e-8
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024, as in torch.optim.Muon
ITERATIONS = 5


type Gradients = dict[Tensor, Tensor]  # by parameter; one with no gradient is absent


class UpdateRule(Protocol):
    state: dict[str, Tensor]

    def compute_update(self, gradient: Tensor, step: Tensor) -> Tensor: ...


class Adam:
    """Adam with bias correction."""

    def __init__(self, template: Tensor, beta1: float, beta2: float) -> None:
        self.beta1, self.beta2 = beta1, beta2
        self.state = {"mean": torch.zeros_like(template), "square": torch.zeros_like(template)}

    def compute_update(self, gradient: Tensor, step: Tensor) -> Tensor:
        """Update both moments with `gradient`, and return their bias-corrected ratio."""
        mean = self.state["mean"].lerp_(gradient, 1 - self.beta1)
        square = self.state["square"].lerp_(gradient.square(), 1 - self.beta2)
        denominator = (square / (1 - self.beta2 ** (step + 1))).sqrt_().add_(EPSILON)
        return (mean / (1 - self.beta1 ** (step + 1))).div_(denominator)


class Muon:
    """Muon on a whole stack. torch's takes one matrix at a time, and always iterates in bf16."""

    def __init__(self, template: Tensor, dtype: torch.dtype, momentum: float) -> None:
        self.dtype = dtype
        self.momentum = momentum
        self.state = {"mean": torch.zeros_like(template)}

    def compute_update(self, gradient: Tensor, step: Tensor) -> Tensor:
        """Update the momentum with `gradient`, and return its orthogonalised Nesterov form."""
        mean = self.state["mean"].lerp_(gradient, 1 - self.momentum)
        nesterov, (_, rows, columns) = gradient.lerp(mean, self.momentum), gradient.shape
        return compute_polar_factor(nesterov.to(self.dtype)).float() * max(1, rows / columns) ** 0.5


class MixedMuon:
    """Muon on a sum of two gradient EMAs, as AdEMAMix does for Adam.

    `quick` and `slow` are their decay rates, and `weight` scales the slow one.
    """

    def __init__(
        self,
        template: Tensor,
        dtype: torch.dtype,
        dim: int,
        quick: float,
        slow: float,
        weight: float,
    ) -> None:
        self.dtype, self.quick, self.slow, self.weight = dtype, quick, slow, weight
        self.state = {"mean": torch.zeros_like(template), "slow": torch.zeros_like(template)}
        # With this, the vectors along `dim` of every matrix turn by the same mean angle.
        self.scale = (template[0].numel() / template.shape[dim] / min(template.shape[1:])) ** 0.5

    def compute_update(self, gradient: Tensor, step: Tensor) -> Tensor:
        """Update both EMAs with `gradient`, and return their orthogonalised sum."""
        quick = self.state["mean"].lerp_(gradient, 1 - self.quick)
        slow = self.state["slow"].lerp_(gradient, 1 - self.slow)
        mixed = gradient.lerp(quick, self.quick).add_(slow, alpha=self.weight)
        return compute_polar_factor(mixed.to(self.dtype)).float().mul_(self.scale)


def compute_polar_factor(x: Tensor) -> Tensor:  # (matrices, rows, columns)
    """Return `x` with every singular value moved toward 1, by Newton–Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return compute_polar_factor(x.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
