"""How well an edit deletes one op, and spares the others."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from colorscout.config.color_task import require_color_task
from colorscout.config.dopesheet import Floats
from colorscout.errors import UserError, format_suggestion
from colorscout.scoring.answers import validate_answers
from colorscout.scoring.edits import project_out
from colorscout.scoring.predictors import predict, states
from colorscout.tasks.color.bayes import posterior
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.edit_metrics import (
    compute_means_by_op,
    compute_mixture,
    create_color_scorer,
    encode_true_op,
)
from colorscout.tasks.interface import ChunkScorer

DOSES = (0.25, 0.5, 0.75, 1.0)
# The other axes take turns among up to this many disjoint parts of the contexts.
MAX_PART_COUNT, MIN_PART_SIZE_PER_OP = 21, 90
EEM, KL, VARIATION = range(3)  # the measures, in the last dimension of an array of means


def removal(
    model: nn.Module,
    contexts: Contexts,
    op: str,
    axis: int = 0,
    *,
    answers: ArrayLike | None = None,
) -> dict[str, Any]:
    """Return how well projecting out `axis` removes `op`: `removal`, `spill` and `landing`.

    An op's net drop is its fall in EEM, less the median fall along the other axes at that dose. The
    null is the Bayes predictive with `op` removed from the posterior. `by_dose` has the details.
    To measure any other change to the model, give its `answers` after that change; nothing is then
    subtracted from the fall.
    """
    ops = require_color_task(contexts.task).ops
    if op not in ops or len(ops) < 2:
        raise UserError(
            f"removal needs {op!r} and another op in the task; {format_suggestion(op, ops)}"
        )
    op_index, null = ops.index(op), _compute_null(contexts, ops.index(op))
    score_answers = _create_scorer(contexts, null)

    def compute_means(probabilities: Tensor) -> Floats:  # (ops, measures)
        values = torch.stack(list(score_answers(probabilities, slice(None)).values()), dim=1)
        return torch.stack(
            [values[is_op].mean(0) for is_op in encode_true_op(contexts).T > 0]
        ).numpy()

    doses: tuple[float, ...] = DOSES if answers is None else (1.0,)
    if answers is None:
        edits = [None, *(project_out(axis, dose) for dose in doses)]
        means = compute_means_by_op(model, contexts, edits, score_answers).numpy()
        typical_drops = _compute_typical_drops(model, contexts, axis)
    else:
        sides = predict(model, contexts), validate_answers(answers, contexts.answer_shape)
        means, typical_drops = np.stack(list(map(compute_means, sides))), np.zeros(1)
    clean, null_eem = means[0], float(compute_means(null)[op_index, EEM])
    net_drops = clean[:, EEM] - means[1:, :, EEM] - typical_drops  # (dose, op)
    by_dose = [
        {"dose": dose, "op": name, "eem": float(eem), "kl": float(kl), "net_drop": float(drop)}
        for dose, scores, drops in zip(
            (0, *doses), means, (0 * net_drops[0], *net_drops), strict=True
        )
        for name, (eem, kl, _), drop in zip(ops, scores, drops, strict=True)
    ]
    return {
        "removal": float(net_drops[-1, op_index] / (clean[op_index, EEM] - null_eem)),
        "spill": float(np.delete(net_drops, op_index, axis=1).max()),
        "landing": float(1 - means[-1, op_index, VARIATION] / clean[op_index, VARIATION]),
        "null_eem": null_eem,
        "by_dose": by_dose,
    }


def _compute_null(contexts: Contexts, op_index: int) -> Tensor:  # (n, 216)
    beliefs = posterior(contexts.task, contexts)
    others = (torch.arange(beliefs.shape[1]) != op_index).double()
    weights = (beliefs * others).where(beliefs @ others[:, None] > 0, others)
    return compute_mixture(contexts, weights / weights.sum(1, keepdim=True))


def _create_scorer(contexts: Contexts, null: Tensor) -> ChunkScorer:
    score_answers = create_color_scorer(contexts)

    def add_variation(answers: Tensor, rows: slice) -> dict[str, Tensor]:
        off_colors = 1 - answers.sum(1)
        variation = ((answers - null[rows]).abs().sum(1) + off_colors) / 2
        return score_answers(answers, rows) | {"variation": variation}

    return add_variation


def _compute_typical_drops(model: nn.Module, contexts: Contexts, axis: int) -> Floats:  # (dose, op)
    """Return the median fall in EEM along the axes other than `axis`.

    Each is scored on one part of the contexts. The median averages out the parts' sampling errors.
    """
    other_axes = [n for n in range(states(model, contexts[:1])[0].shape[-1]) if n != axis]
    is_true = encode_true_op(contexts).long()
    part_count = int(is_true.sum(0).min()) // MIN_PART_SIZE_PER_OP
    part_count = max(1, min(part_count, MAX_PART_COUNT, len(other_axes) // 2))
    ranks, drops = (is_true.cumsum(0) * is_true).sum(1), []  # among the contexts of the same op
    for index in range(part_count):
        part = contexts[ranks % part_count == index]
        edits = [project_out(n, dose) for n in other_axes[index::part_count] for dose in DOSES]
        means = compute_means_by_op(model, part, [None, *edits], create_color_scorer(part))
        drops.append((means[0] - means[1:])[..., EEM].unflatten(0, (-1, len(DOSES))))
    return np.median(torch.cat(drops).numpy(), axis=0)
