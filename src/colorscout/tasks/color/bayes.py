"""The posterior over ops, and the distributions of answers that follow from it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from colorscout.config.color_task import PAIR_TOKENS, ROLES, TaskSpec
from colorscout.errors import UserError
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.ops import compute_answer_mixture, compute_answer_prob
from colorscout.tasks.color.tokens import Lines


def posterior(task: TaskSpec, lines: Lines) -> Tensor:  # (n, ops of the task), float64
    """Return the probability of each op of `task`, given the examples of `lines`.

    Raises a `UserError` for a line that no op can produce.
    """
    grammar = Grammar.from_task(task)
    beliefs = torch.empty(len(lines), grammar.op_count, dtype=torch.float64)
    for rows in lines.iter_chunks():
        beliefs[rows] = compute_running_posterior(grammar, lines[rows])[:, -1]
    impossible = beliefs.isnan().any(-1).nonzero()
    if len(impossible):
        raise UserError(
            f"no op can explain the examples of context {int(impossible[0])} "
            f"({len(impossible):,} of {len(lines):,} are like that): with uniform_noise = 0 and "
            f"replacement = {task.replacement:g}, they have no chance under any op of the task"
        )
    return beliefs


def compute_color_predictive(task: TaskSpec, lines: Lines) -> Tensor:  # (n, 216), float64
    """Return the ops' answers to each query, weighted by the posterior."""
    grammar, beliefs = Grammar.from_task(task), posterior(task, lines)
    probs = torch.empty(len(lines), COLOR_COUNT, dtype=torch.float64)
    for rows in lines.iter_chunks():
        probs[rows] = compute_query_mixture(grammar, lines[rows], beliefs[rows])
    return probs


def compute_query_mixture(grammar: Grammar, lines: Lines, weights: Tensor) -> Tensor:  # (n, 216)
    """Return the ops' answers to each query, mixed with the (n, ops) `weights`."""
    return compute_answer_mixture(grammar.answers[lines.a[:, -1], lines.b[:, -1]], weights)


def compute_likelihood(grammar: Grammar, lines: Lines) -> Tensor:  # (n, k, ops)
    """Return the probability of each example's answer, given each op as the true one."""
    a, b, y = lines.a[:, :-1], lines.b[:, :-1], lines.y[:, :-1]
    clean = compute_answer_prob(grammar.answers[a, b], y)
    return apply_replacement_noise(grammar, clean) + grammar.uniform_noise / COLOR_COUNT


def compute_running_posterior(grammar: Grammar, lines: Lines) -> Tensor:  # (n, k + 1, ops)
    """Return the posterior after 0, 1, … k examples; NaN once every op is ruled out."""
    evidence = F.pad(compute_likelihood(grammar, lines).log(), (0, 0, 1, 0)).cumsum(1)
    return (grammar.op_weights.log() + evidence).softmax(-1)


def compute_token_posterior(grammar: Grammar, lines: Lines) -> Tensor:  # (n, 6k + 6, ops)
    """Return the posterior at each token of a line, given the tokens up to and including it."""
    beliefs = compute_running_posterior(grammar, lines)
    last = beliefs[:, -1] * compute_answer_prob(
        grammar.answers[lines.a[:, -1], lines.b[:, -1]], lines.y[:, -1]
    )
    beliefs = torch.cat([beliefs, F.normalize(last, p=1, dim=-1, eps=1e-37)[:, None]], dim=1)
    position = torch.arange(PAIR_TOKENS * lines.a.shape[1], device=beliefs.device)
    return beliefs[:, (position + PAIR_TOKENS - ROLES["answer"]) // PAIR_TOKENS]


def apply_replacement_noise(grammar: Grammar, by_op: Tensor) -> Tensor:  # (..., ops)
    """Return (1 − ρ − κ) times each op's value, plus ρ times the mean of the other ops'.

    Replacement is symmetric, so this converts clean probabilities to likelihoods, and also converts
    a posterior over the true op to one over the op that answers.
    """
    others = (by_op.sum(-1, keepdim=True) - by_op) / max(grammar.op_count - 1, 1)
    clean = (1 - grammar.replacement - grammar.uniform_noise).clamp(min=0)
    return clean * by_op + grammar.replacement * others
