"""Scoring one model under many edits, with Bayes computed once."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import batched, product
from math import ceil

import pandas as pd
import torch
from torch import Tensor, nn

from colorscout.config.color_task import require_color_task
from colorscout.scoring.answers import compute_kl
from colorscout.scoring.predictors import (
    CHUNK_TOKEN_COUNT,
    add_row_indices,
    enable_inference,
    run_model,
)
from colorscout.scoring.progress import track_progress
from colorscout.tasks.color.bayes import compute_query_mixture, posterior
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.interface import ChunkScorer, Edit

MIN_TASK_COUNT = 48  # (edit, chunk) pairs that the threads share at a time


def create_color_scorer(contexts: Contexts) -> ChunkScorer:
    """Return a function that gives the `eem` and `kl` of answers to some rows of `contexts`."""
    true_op_probs = compute_mixture(contexts, encode_true_op(contexts))
    bayes = compute_mixture(contexts)

    def score_answers(answers: Tensor, rows: slice) -> dict[str, Tensor]:
        return {
            "eem": (answers * true_op_probs[rows]).sum(1),
            "kl": compute_kl(bayes[rows], answers),
        }

    return score_answers


def score_edits(
    model: nn.Module, contexts: Contexts, edits: Mapping[Hashable, Edit | None]
) -> pd.DataFrame:
    """Return a row for each `edit` and `op`, with its `contexts`, `eem` and `kl`.

    `edits` maps a name to an edit, or to None for no edit.
    """
    means = compute_means_by_op(
        model, contexts, list(edits.values()), create_color_scorer(contexts)
    )
    counts = encode_true_op(contexts).sum(0).long().tolist()
    rows = [
        (name, op, count, *values)
        for name, by_op in zip(edits, means.tolist(), strict=True)
        for op, count, values in zip(contexts.task.ops, counts, by_op, strict=True)
        if count
    ]
    return pd.DataFrame(rows, columns=["edit", "op", "contexts", "eem", "kl"])


def encode_true_op(contexts: Contexts) -> Tensor:  # (n, ops of the task)
    """Return each context's true op, one-hot."""
    return (
        contexts.op[:, None] == torch.tensor(require_color_task(contexts.task).op_indices)
    ).double()


def compute_mixture(contexts: Contexts, weights: Tensor | None = None) -> Tensor:  # (n, 216)
    """Return the ops' answers to each query, mixed by `weights`, or by the posterior."""
    grammar = Grammar.from_task(contexts.task)
    weights = posterior(contexts.task, contexts) if weights is None else weights
    return torch.cat(
        [compute_query_mixture(grammar, contexts[r], weights[r]) for r in contexts.iter_chunks()]
    )


def compute_means_by_op(
    model: nn.Module, contexts: Contexts, edits: Sequence[Edit | None], measure: ChunkScorer
) -> Tensor:  # (edits, ops, measures)
    """Return the mean of each measure under each of `edits`, by true op."""
    contexts, is_true = add_row_indices(contexts), encode_true_op(contexts)
    chunks = list(contexts.iter_chunks(CHUNK_TOKEN_COUNT))

    def compute_op_sums(task: tuple[Edit | None, slice]) -> Tensor:
        edit, rows = task
        answers = contexts.to_answers(run_model(model, contexts[rows], edit)[0])
        values = torch.stack(list(measure(answers, rows).values()), dim=1)
        return values[:, None].where(is_true[rows, :, None] > 0, 0).sum(0)

    # Several edits at a time if there are few chunks, so that no thread waits for another.
    groups = list(batched(edits, ceil(MIN_TASK_COUNT / len(chunks)), strict=False))
    totals: list[Tensor] = []
    with enable_inference(model, edits) as map_tasks:
        for group in track_progress(groups, "edits"):
            sums = map_tasks(compute_op_sums, product(group, chunks))
            totals += torch.stack(sums).unflatten(0, (len(group), len(chunks))).sum(1)
    return torch.stack(totals) / is_true.sum(0)[:, None]
