"""Soft targets: distributions that a model can be trained on instead of sampled tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.config.color_task import PAIR_TOKENS, ROLES
from colorscout.tasks.color.bayes import apply_replacement_noise, compute_running_posterior
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.ops import compute_answer_mixture
from colorscout.tasks.color.tokens import VOCABULARY, Lines


def compute_exact_targets(grammar: Grammar, lines: Lines) -> Tensor:  # (n, k + 1, 216)
    """Return the exact distribution of the token after each `=`, given the line so far."""
    beliefs = compute_running_posterior(grammar, lines)
    pairs = beliefs.shape[1]
    is_example = (torch.arange(pairs, device=beliefs.device) < pairs - 1)[:, None]
    answering = torch.where(is_example, apply_replacement_noise(grammar, beliefs), beliefs)
    from_ops = compute_answer_mixture(grammar.answers[lines.a, lines.b], answering)
    return from_ops + is_example * grammar.uniform_noise / COLOR_COUNT


def compute_predictive_targets(grammar: Grammar, lines: Lines) -> Tensor:  # (n, k + 1, 216)
    """Return the Bayes predictive at each `=`, treating that pair as a noise-free query."""
    return compute_answer_mixture(
        grammar.answers[lines.a, lines.b], compute_running_posterior(grammar, lines)
    )


def pad_to_vocabulary(color_probs: Tensor) -> Tensor:  # (..., 216) -> (..., 256)
    """Return probabilities over the colors, with zeros for the other tokens."""
    return F.pad(color_probs, (0, VOCABULARY - COLOR_COUNT))


def compute_token_probs(tokens: Tensor, answers: Tensor) -> Tensor:  # (n, time, 256)
    """Return the distribution of each token, given those of the (n, k + 1) `answers`."""
    vocabulary = torch.arange(VOCABULARY, device=tokens.device)
    one_hot = tokens[..., None] == vocabulary
    uniform_color = (vocabulary < COLOR_COUNT).float() / COLOR_COUNT
    probs = torch.where(tokens[..., None] < COLOR_COUNT, uniform_color, one_hot)
    probs[:, ROLES["answer"] :: PAIR_TOKENS] = pad_to_vocabulary(answers)
    return probs
