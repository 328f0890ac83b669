"""The paired comparison of two predictors of the color task, including their top answers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from colorscout.scoring.paired import compare_paired_scores, label_sides
from colorscout.scoring.statistics import (
    TIE_TOLERANCE,
    compute_mcnemar_p,
)
from colorscout.scoring.types import Comparison, ContextScores
from colorscout.tasks.color.bayes import compute_query_mixture, posterior
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.ops import compute_answer_prob

Flags = NDArray[np.bool_]


def audit_color_scores(
    contexts: Contexts, first: ContextScores, second: ContextScores
) -> Comparison:
    """Return the paired comparison by op, and how the two predictors' top answers differ."""
    clusters = (contexts.a[:, -1] * COLOR_COUNT + contexts.b[:, -1]).numpy()
    op, sides = contexts.op.numpy(), (first, second)
    op_masks = {contexts.task.all_ops[index]: op == index for index in np.unique(op)}
    is_changed, is_bayes_repeat = first["top"] != second["top"], _is_bayes_repeat(contexts)
    return compare_paired_scores(first, second, ("eem", "kl"), clusters, op_masks) | {
        "top_answers": {
            "changed": int(is_changed.sum()),
            "distinct": label_sides(*(len(np.unique(side["top"])) for side in sides)),
            "entropy": label_sides(*(_compute_entropy(side["top"]) for side in sides)),
            "margin_where_changed": label_sides(
                *(_compute_median(side["margin"][is_changed]) for side in sides)
            ),
            "margin_elsewhere": label_sides(
                *(_compute_median(side["margin"][~is_changed]) for side in sides)
            ),
        },
        "mcnemar": {
            "right": _count_flips(*(_is_correct(contexts, side["top"]) for side in sides)),
            "repeats": _count_flips(
                *(_is_repeat(contexts, side["top"]) & ~is_bayes_repeat for side in sides)
            ),
        },
    }


def _compute_entropy(top: NDArray[np.uint8]) -> float:
    frequencies = np.unique(top, return_counts=True)[1] / len(top)
    return float((frequencies * np.log(1 / frequencies)).sum())


def _compute_median(values: NDArray[np.float64]) -> float:
    return float(np.median(values)) if len(values) else np.nan


def _count_flips(first: Flags, second: Flags) -> dict[str, Any]:
    discordant = {
        "only_first": int((first & ~second).sum()),
        "only_second": int((second & ~first).sum()),
    }
    return (
        label_sides(first.sum(), second.sum())
        | discordant
        | {"nominal_p": compute_mcnemar_p(*discordant.values())}
    )


def _is_correct(contexts: Contexts, top: NDArray[np.uint8]) -> Flags:
    """Return whether the true op can give the answer `top`."""
    op_index = torch.searchsorted(torch.tensor(contexts.task.op_indices), contexts.op)
    levels = Grammar.from_task(contexts.task).answers[
        contexts.a[:, -1], contexts.b[:, -1], op_index
    ]
    return (compute_answer_prob(levels[:, None], torch.tensor(top).long())[:, 0] > 0).numpy()


def _get_visible_colors(contexts: Contexts) -> torch.Tensor:  # (n, 3k + 2)
    return torch.cat([contexts.a, contexts.b, contexts.y[:, :-1]], dim=1)


def _is_repeat(contexts: Contexts, top: NDArray[np.uint8]) -> Flags:
    return (_get_visible_colors(contexts).numpy() == top[:, None]).any(1)


def _is_bayes_repeat(contexts: Contexts) -> Flags:
    """Return whether Bayes's top answer, or one that ties with it, is a color of the context."""
    grammar, beliefs = Grammar.from_task(contexts.task), posterior(contexts.task, contexts)
    parts = []
    for rows in contexts.iter_chunks():
        bayes = compute_query_mixture(grammar, contexts[rows], beliefs[rows])
        parts.append(
            bayes.gather(1, _get_visible_colors(contexts[rows])).amax(1)
            > bayes.amax(1) - TIE_TOLERANCE
        )
    return torch.cat(parts).numpy()
