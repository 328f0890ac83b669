"""Checks that a user's model can be scored: it is causal, and its weights decide its outputs."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from colorscout.components.isolation import seed_generators
from colorscout.model.hooks import call_with_lines
from colorscout.model.interface import run_forward, use_eval_mode
from colorscout.model.line_data import ForwardInput, clone_lines, select_rows
from colorscout.model.weights import get_weights, load_weights

MAX_CUTS = 32
WEIGHT_NOISE = 0.05  # so that a layer that starts at zero does not hide what it will compute
TOLERANCE = 1e-4  # of the largest logit; rounding errors, as of an FFT, are far smaller


@torch.no_grad()
def find_causality_violation(model: nn.Module, lines: ForwardInput, vocabulary: int) -> str | None:
    """Return how a position sees a later one, or None. This changes the model's weights.

    Each row of the test has the same prefix of a line twice, with different tokens after it. What
    hooks know of the line, other than its tokens, is the same both times.
    """
    length = lines.tokens.shape[1]
    cuts = torch.linspace(1, length - 1, min(length - 1, MAX_CUTS)).round().long()
    lines = select_rows(lines, torch.arange(len(cuts)) % len(lines.tokens))
    original = lines.tokens
    with seed_generators(0):
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(WEIGHT_NOISE * torch.randn_like(weight))
    for module in model.modules():
        # Batch statistics in training are ordinary practice, and tell next to nothing of one token.
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    weights = {name: tensor.clone() for name, tensor in get_weights(model).items()}

    def compute_logits(rows: Tensor, is_training: bool) -> Tensor:
        load_weights(model, weights)
        with seed_generators(0), nullcontext() if is_training else use_eval_mode(model):
            return _compute_logits(model, lines._replace(tokens=rows, training=is_training))

    def compute_errors(row_cuts: Tensor, is_training: bool) -> Tensor:
        """Return how far each logit before its row's cut moves, if that is more than rounding."""
        is_later = torch.arange(length) >= row_cuts[:, None]
        shifted = (original + 1 + row_cuts[:, None] % (vocabulary - 1)) % vocabulary
        first, changed, repeated = (
            compute_logits(rows, is_training)
            for rows in (original, shifted.where(is_later, original), original)
        )
        threshold, errors = TOLERANCE * first.abs().max(), (changed - first).abs().amax(-1)
        # A model that counts its calls differs from itself, and cannot be compared in that mode.
        is_repeatable = (repeated - first).abs().max() <= threshold
        return errors * (~is_later & (errors > threshold) & is_repeatable)

    for mode in "eval", "training":
        errors = compute_errors(cuts, mode == "training")
        row, position = divmod(int(errors.argmax()), length)
        # In training, a mean over the batch may see another row's change at the same position.
        if errors.any() and (
            mode == "eval" or compute_errors(cuts[row].expand_as(cuts), True).any()
        ):
            return (
                f"sees later positions in {mode} mode: changing the tokens from position "
                f"{int(cuts[row])} on moves the logits at position {position} by "
                f"{errors.max():.2g}. Give it a causal mask, and take the batch dimension first"
            )
    return None


@torch.no_grad()
def find_reload_mismatch(
    trained: nn.Module, reloaded: nn.Module, lines: ForwardInput
) -> str | None:
    """Return a message if `reloaded`, given the weights of `trained`, answers differently."""
    load_weights(reloaded, get_weights(trained))
    logits = []
    for model in trained, reloaded:
        with use_eval_mode(model), seed_generators(0):
            logits.append(_compute_logits(model, lines))
    if (error := (logits[0] - logits[1]).abs().max()) > TOLERANCE * logits[0].abs().max():
        return (
            f"cannot be stored: a new instance with its state_dict gives logits that differ by "
            f"{error:.2g}. Keep all that decides them in parameters, buffers or get_extra_state()"
        )
    return None


def _compute_logits(model: nn.Module, lines: ForwardInput) -> Tensor:
    copy = clone_lines(lines) if lines.metadata else lines
    return call_with_lines(copy, run_forward, model, lines.tokens)[0].float().nan_to_num(0, 0, 0)
