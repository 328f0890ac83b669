"""The exact GELU, x·Φ(x), with a quicker way to its gradient for a compiled step on a CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.model.kernels.attention import is_compiling_for_cpu

# Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7, which is also torch's erf on a CPU.
P, SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def apply_gelu(x: Tensor) -> Tensor:
    """Return GELU(x), with the fused gradient if the compiler is tracing for a CPU."""
    if is_compiling_for_cpu(x):
        return _Gelu.apply(x)
    return F.gelu(x)


class _Gelu(torch.autograd.Function):
    """Φ and its derivative share one exponential, where torch's two passes compute three."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        x = inputs.float()
        gaussian, t = torch.exp(-0.5 * x * x), 1 / (1 + P / math.sqrt(2) * x.abs())
        series = SERIES[0] / 2 * t
        for coefficient in SERIES[1:]:
            series = (series + coefficient / 2) * t
        cdf = torch.where(x < 0, series * gaussian, 1 - series * gaussian)
        derivative = cdf + x * gaussian * (2 * math.pi) ** -0.5
        # As one tensor, or the compiler would discard the derivative and compute it again.
        value, derivative = torch.stack([x * cdf, derivative]).to(inputs.dtype)
        context.save_for_backward(derivative)
        return value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.saved_tensors[0]
