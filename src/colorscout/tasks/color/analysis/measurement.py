"""The input of every measurement: contexts, one predictor's answers, and their scores."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from colorscout.scoring.answers import validate_answers
from colorscout.scoring.types import ContextScores
from colorscout.tasks.color.bayes import compute_query_mixture, posterior
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import Grammar
from colorscout.tasks.color.scores import score_validated_answers
from colorscout.tasks.color.thresholds import CONFIDENT_BAND


class ScoredChunk(NamedTuple):
    """Some of the contexts, with their distributions over the colors."""

    contexts: Contexts
    bayes: Tensor  # (n, 216)
    predicted: Tensor  # (n, 216)


class ScoredContexts:
    """Contexts with a row of scores each. Without `answers`, the predictor is Bayes."""

    def __init__(self, contexts: Contexts, answers: ArrayLike | None = None) -> None:
        self.contexts, self.grammar = contexts, Grammar.from_task(contexts.task)
        self.answers = None if answers is None else validate_answers(answers, contexts.answer_shape)
        self.beliefs = posterior(contexts.task, contexts)
        self.context_table = score_validated_answers(contexts, self.beliefs, self.answers)

    @cached_property
    def confident(self) -> pd.DataFrame:
        """The rows of `context_table` in the band `CONFIDENT_BAND`."""
        return self.context_table[self.context_table["band"] == CONFIDENT_BAND]

    def iter_chunks(self, rows: pd.DataFrame) -> Iterator[ScoredChunk]:
        """Yield the contexts of some `rows` of `context_table`, in order, in at least one chunk."""
        for part in torch.tensor(rows.index.to_numpy()).split(1024):
            contexts = self.contexts[part]
            bayes = compute_query_mixture(self.grammar, contexts, self.beliefs[part])
            yield ScoredChunk(
                contexts, bayes, bayes if self.answers is None else self.answers[part]
            )

    def add_columns(
        self, rows: pd.DataFrame, compute_columns: Callable[[ScoredChunk], dict[str, Tensor]]
    ) -> pd.DataFrame:
        """Return `rows` with the columns that `compute_columns` gives for each chunk."""
        parts = [compute_columns(chunk) for chunk in self.iter_chunks(rows)]
        columns = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
        return pd.concat([rows, pd.DataFrame(columns, rows.index)], axis=1)

    def to_context_scores(self) -> ContextScores:
        """Return each context's scores, its top answer, and that answer's margin in logits."""
        if self.answers is None:
            return {}
        best, runner_up = self.answers.topk(2).values.log().unbind(1)
        return {
            **{measure: self.context_table[measure].to_numpy() for measure in ("eem", "kl")},
            "top": self.answers.argmax(1).numpy().astype(np.uint8),
            "margin": (best - runner_up).nan_to_num(0, torch.inf).numpy(),
        }


class Measurement:
    """Wraps a function of `ScoredContexts`, so that it takes contexts and answers."""

    def __init__(self, function: Callable[[ScoredContexts], pd.DataFrame]) -> None:
        self.compute_table = function
        self.__name__, self.__doc__ = function.__name__, function.__doc__

    def __call__(self, contexts: Contexts, answers: ArrayLike | None = None) -> pd.DataFrame:
        return self.compute_table(ScoredContexts(contexts, answers))


def compute_group_means(rows: pd.DataFrame, key: str, columns: list[str]) -> pd.DataFrame:
    """Return a row for each value of `key`: its number of contexts, and the means of `columns`."""
    codes, groups = pd.factorize(rows[key], sort=True)  # several times faster than `groupby`
    counts = np.bincount(codes)
    means = {name: np.bincount(codes, rows[name].to_numpy()) / counts for name in columns}
    return pd.DataFrame({key: groups, "contexts": counts} | means)
