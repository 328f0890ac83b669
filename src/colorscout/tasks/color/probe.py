"""Linear probes for the hidden op and for the posterior, at each layer and position."""

import torch
from torch import Tensor

from colorscout.scoring.probes import Features, ProbeTable, compute_accuracy, probe_positions
from colorscout.tasks.color.bayes import compute_token_posterior
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import Grammar

FITTED_PER_OP = 500


def probe_ops(features: Features, fitted: Contexts, scored: Contexts) -> ProbeTable:
    """Return the `accuracy` of a logistic regression for the true op, beside that of `bayes`.

    Bayes names the op with the highest posterior, given the line up to that position.
    """
    op_indices, beliefs = torch.tensor(scored.task.op_indices), _compute_beliefs(scored)
    fitted_labels, labels = (
        torch.searchsorted(op_indices, part.op)[:, None].expand(-1, beliefs.shape[1])
        for part in (fitted, scored)
    )
    table = probe_positions(features, fitted_labels, labels)
    table["bayes"] = compute_accuracy(beliefs.transpose(0, 1), labels.T).numpy()[table["position"]]
    return table


def probe_posterior(features: Features, fitted: Contexts, scored: Contexts) -> ProbeTable:
    """Return the `r2` and `mse` of a linear regression for the posterior at each position."""
    return probe_positions(features, _compute_beliefs(fitted), _compute_beliefs(scored))


def _compute_beliefs(contexts: Contexts) -> Tensor:  # (n, positions of a prompt, ops of the task)
    return compute_token_posterior(Grammar.from_task(contexts.task), contexts)[:, :-2]
