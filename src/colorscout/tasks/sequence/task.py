"""The implementation of `Task` for any `SequenceTask`."""

import json
import math
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from colorscout.components.cache import call_cached, call_once_per_recorder
from colorscout.config.recipe import Recipe
from colorscout.config.sequence_task import SequenceTaskSpec, check_answer_size
from colorscout.errors import UserError
from colorscout.scoring.answers import compute_kl, validate_answers
from colorscout.scoring.probes import Features, ProbeTable
from colorscout.scoring.types import EEM_KEYS, EvaluationResult, Scores
from colorscout.tasks.interface import Batches, ChunkScorer, CurveScorer, Task
from colorscout.tasks.sequence.batches import SequenceBatches
from colorscout.tasks.sequence.contexts import Sequences
from colorscout.tasks.sequence.instance import TaskInstance
from colorscout.tasks.sequence.oracle_check import check_oracle
from colorscout.tasks.sequence.probe import FITTED_TOKEN_COUNT, probe_beliefs
from colorscout.tasks.streams import Stream

SAMPLE_CHUNK_SIZE = 250  # sequences for each seed; changing it changes every held-out set


class SequenceTaskAdapter(Task[Sequences]):
    spec: SequenceTaskSpec

    def __init__(self, spec: SequenceTaskSpec) -> None:
        self.spec, self.instance = spec, call_once_per_recorder(spec.component, TaskInstance)
        self.class_count, self.prompt_length = self.instance.vocabulary_size, self.instance.length
        self.vocabulary = self.class_count + 1  # with the start token

    def check_definition(self) -> None:
        if self.spec.component.digest:  # the test suite checks the built-in tasks
            call_cached(self.spec.component, check_oracle)

    def draw_contexts(self, count: int, seed: int, stream: Stream) -> Sequences:
        check_answer_size(count, self.prompt_length, self.class_count)
        parts = [
            self.instance.sample_sequences(SAMPLE_CHUNK_SIZE, (int(stream), seed, index))
            for index in range(math.ceil(count / SAMPLE_CHUNK_SIZE))
        ]
        return Sequences(
            torch.from_numpy(np.concatenate(parts)[:count]), self.spec, self.class_count
        )

    def create_batches(self, spec: Recipe, device: torch.device, is_validation: bool) -> Batches:
        # Training has an instance of its own, so that scoring cannot change its batches.
        instance = self.instance if is_validation else TaskInstance(self.spec.component)
        return SequenceBatches(instance, spec, device, is_validation)

    def compute_predictive(self, contexts: Sequences) -> Tensor:
        tokens = contexts.tokens.numpy()
        problem = self.instance.find_token_problem(tokens, len(contexts))
        if problem:
            raise UserError(f"the tokens {problem}")
        return torch.from_numpy(self.instance.compute_predictive(tokens))

    def score_contexts(self, contexts: Sequences, answers: ArrayLike | None) -> pd.DataFrame:
        return pd.DataFrame(self.evaluate_answers(contexts, answers).context_scores)

    def evaluate_answers(
        self,
        contexts: Sequences,
        answers: ArrayLike | None,
        table_names: Container[str] | None = (),
    ) -> EvaluationResult:
        predictive = self.compute_predictive(contexts)
        return self._score_answers(contexts, predictive, predictive if answers is None else answers)

    def create_curve_scorer(self, contexts: Sequences) -> CurveScorer:
        predictive = self.compute_predictive(contexts)

        def score_answers(answers: Tensor) -> dict[str, float]:
            scores = self._score_answers(contexts, predictive, answers).scores
            return {measure: scores[measure] for measure in ("kl", "loss", "bayes_loss")}

        return score_answers

    def create_chunk_scorer(self, contexts: Sequences) -> ChunkScorer:
        predictive = self.compute_predictive(contexts)

        def score_answers(answers: Tensor, rows: slice) -> dict[str, Tensor]:
            losses = _compute_losses(answers, contexts.tokens[rows])
            measures = {"loss": losses, "kl": compute_kl(predictive[rows], answers)}
            return {name: self.compute_position_mean(values) for name, values in measures.items()}

        return score_answers

    def compute_position_mean(self, values: Tensor) -> Tensor:
        return values[:, torch.tensor(self.instance.scored_mask)].mean(1)

    def draw_counterfactuals(self, contexts: Sequences, seed: int) -> Sequences:
        return self.draw_contexts(len(contexts), seed, Stream.COUNTERFACTUALS)

    def draw_probe_contexts(self, size: int | None) -> Sequences:
        count = size or math.ceil(FITTED_TOKEN_COUNT / self.prompt_length)
        return self.draw_contexts(count, 0, Stream.PROBE)

    def fit_probe(
        self, target: str, features: Features, fitted: Sequences, scored: Sequences
    ) -> ProbeTable:
        return probe_beliefs(self.instance, features, fitted, scored).scores

    def to_arrays(self, contexts: Sequences) -> dict[str, Any]:
        return {"tokens": contexts.tokens.numpy(), "task": json.dumps(self.spec.to_data())}

    def _score_answers(
        self, contexts: Sequences, predictive: Tensor, answers: ArrayLike
    ) -> EvaluationResult:
        predicted = validate_answers(answers, contexts.answer_shape)
        measures = {  # (n, length) each, in nats
            "kl": torch.cat(
                [compute_kl(predictive[rows], predicted[rows]) for rows in contexts.iter_chunks()]
            ),
            "loss": _compute_losses(predicted, contexts.tokens),
            "bayes_loss": _compute_losses(predictive, contexts.tokens),
        }
        mask, count = self.instance.scored_mask, len(contexts)
        by_context = {name: values.numpy()[:, mask].mean(1) for name, values in measures.items()}
        scores: Scores = {"contexts": count} | dict.fromkeys(EEM_KEYS)
        for name, values in by_context.items():
            has_error = count > 1 and np.isfinite(values).all()
            error = values.std(ddof=1) / math.sqrt(count) if has_error else math.nan
            scores |= {name: float(values.mean()), f"{name}_se": float(error)}
        scores |= {
            "infinite_kl": int(np.isinf(by_context["kl"]).sum()),
            "scored_positions": np.flatnonzero(mask).tolist(),
            "by_position": {name: values.mean(0).tolist() for name, values in measures.items()},
        }
        return EvaluationResult(scores, {}, by_context)


def _compute_losses(probabilities: Tensor, tokens: Tensor) -> Tensor:  # (n, length), in nats
    return -probabilities.gather(2, tokens[..., None])[..., 0].log()
