"""EEM and KL for each context, and their means: overall, by op and by posterior band."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from colorscout.config.dopesheet import Floats
from colorscout.scoring.answers import compute_kl
from colorscout.scoring.types import Scores
from colorscout.tasks.color.bayes import compute_query_mixture
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.thresholds import BANDS, PASS_MARGIN

MEASURES = ("eem", "kl", "ceiling", "floor", "told_op", "gap")


def score_validated_answers(
    contexts: Contexts, beliefs: Tensor, answers: Tensor | None
) -> pd.DataFrame:
    """Return each context's op, posterior, band and measures, given its posterior `beliefs`.

    With `answers` None, score Bayes.
    """
    task = contexts.task
    grammar = Grammar.from_task(task)
    is_true = (contexts.op[:, None] == torch.tensor(task.op_indices)).double()
    prior = (grammar.op_weights / grammar.op_weights.sum()).expand_as(beliefs)

    parts = []
    for rows in contexts.iter_chunks():
        true_op_probs, bayes, prior_predictive = (
            compute_query_mixture(grammar, contexts[rows], weights[rows])
            for weights in (is_true, beliefs, prior)
        )
        predicted = bayes if answers is None else answers[rows]
        match_probs = [
            (p * true_op_probs).sum(-1) for p in (predicted, bayes, prior_predictive, true_op_probs)
        ]
        parts.append(torch.stack([*match_probs, compute_kl(bayes, predicted)], dim=1))

    eem, ceiling, floor, told_op, kl = torch.cat(parts).numpy().T
    true_posterior = (beliefs * is_true).sum(-1).numpy()
    # Rounded first: two ops that tie have a posterior of 0.5, give or take the last bit.
    band_codes = np.searchsorted(list(BANDS.values()), true_posterior.round(12), side="right")
    labels = {
        "op": pd.Categorical.from_codes(contexts.op.numpy(), pd.Index(task.all_ops)),
        "posterior": true_posterior,
        "band": pd.Categorical.from_codes(band_codes, pd.Index(list(BANDS)), ordered=True),
    }
    measures = eem, kl, ceiling, floor, told_op, ceiling - eem
    return pd.DataFrame(labels | dict(zip(MEASURES, measures, strict=True)))


def summarize_scores(table: pd.DataFrame) -> Scores:
    """Return the means and standard errors of `table`: overall, `by_op` and `by_band`."""
    columns = {name: table[name].to_numpy() for name in MEASURES}
    # The number of contexts of each op is fixed, so differences between ops are no sampling error.
    summary = _compute_means(columns, np.unique(table["op"].cat.codes, return_inverse=True)[1])
    summary["pass_line"] = summary["ceiling"] - PASS_MARGIN
    for key in ("op", "band"):
        groups = summary[f"by_{key}"] = {}
        codes = table[key].cat.codes.to_numpy()
        for code, name in enumerate(table[key].cat.categories):
            if (mask := codes == code).any():
                group = {measure: values[mask] for measure, values in columns.items()}
                groups[name] = _compute_means(group, np.zeros(mask.sum(), int))
    return summary


def _compute_means(columns: dict[str, Floats], strata: NDArray[np.int64]) -> Scores:
    """Return the means of `columns`, with standard errors from the variance within `strata`."""
    sizes = np.bincount(strata)

    def compute_standard_error(values: np.ndarray) -> float:
        degrees_of_freedom = len(values) - len(sizes)
        if degrees_of_freedom == 0 or not np.isfinite(values).all():
            return math.nan
        residuals = values - (np.bincount(strata, values) / sizes)[strata]
        return math.sqrt((residuals**2).sum() / degrees_of_freedom / len(values))

    summary: dict[str, Any] = {"contexts": len(strata)}
    for name, values in columns.items():
        summary |= {name: float(values.mean()), f"{name}_se": compute_standard_error(values)}

    gained, available = columns["eem"] - columns["floor"], columns["ceiling"] - columns["floor"]
    max_improvement = float(available.mean())
    skill = skill_se = math.nan  # undefined if the examples carry no information
    if abs(max_improvement) > 1e-9:
        skill = float(gained.mean()) / max_improvement
        # By the delta method.
        skill_se = compute_standard_error((gained - skill * available) / max_improvement)
    infinite = int(np.isinf(columns["kl"]).sum())
    return summary | {"skill": skill, "skill_se": skill_se, "infinite_kl": infinite}
