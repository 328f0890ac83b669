"""The two losses of the published anchoring recipe. Labels are on lines, never on roles.

`alpha` is a hidden state's first coordinate. Layer 0 is the embedding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import colorscout as cs

LINE_LENGTH = 24  # tokens, with three examples
PULLED_LAYERS = (1, 2, 3)
LAYER_TEMPERATURE = 0.1
INITIAL_ANTI_WEIGHT, FINAL_ANTI_WEIGHTS = 0.25, (0.2, 0.1575, 0.115, 0.0725, 0.03)  # by layer


def get_line_masks(x: cs.LossInput) -> Tensor:  # (batch, lines, time)
    """Return which tokens of each row belong to each of its lines. Padding counts as a line."""
    starts_line = x.random[:, 1:] != x.random[:, :-1]
    line_index = F.pad(starts_line, (1, 0)).cumsum(1)
    max_line_count = x.tokens.shape[1] // LINE_LENGTH + 2
    return line_index[:, None] == torch.arange(max_line_count, device=line_index.device)[:, None]


def compute_pull(x: cs.LossInput, op: str, share: float, tau: float | Tensor = 0.1) -> Tensor:
    """Label `share` of the lines of `op`, and pull each onto the axis at any position and layer.

    A line that a crop cuts adds nothing to the sum, but counts in the mean.
    """
    is_labelled = (x.op == x.ops.index(op)) & (x.random < share)
    masks = get_line_masks(x) & is_labelled[:, None]
    token_counts = masks.sum(-1)  # (batch, lines); 0 for a line with no label
    is_whole = token_counts == LINE_LENGTH

    alpha = torch.stack(
        [x.states[layer][..., 0] for layer in PULLED_LAYERS]
    )  # (layer, batch, time)
    sums = (((alpha - 1) / tau).exp()[:, :, None] * masks).sum(-1)  # (layer, batch, lines)
    by_layer = -tau * (sums / token_counts.clamp(min=1)).where(is_whole, 1).log()
    by_line = -LAYER_TEMPERATURE * (-by_layer / LAYER_TEMPERATURE).exp().mean(0).log()
    return (by_line * is_whole).sum() / (token_counts > 0).sum().clamp(min=1)


def compute_anti(x: cs.LossInput, progress: float | Tensor = 1.0) -> Tensor:
    """Penalise alpha² on every line. `progress` moves each layer's weight to its final value."""
    is_real = x.op >= 0
    terms = [
        (INITIAL_ANTI_WEIGHT + (final_weight - INITIAL_ANTI_WEIGHT) * progress)
        * (state[..., 0].square() * is_real).sum()
        for final_weight, state in zip(FINAL_ANTI_WEIGHTS, x.states, strict=True)
    ]
    return torch.stack(terms).mean() / is_real.sum()
