"""The color task's implementation of `Task`."""

from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from colorscout.config.color_task import PAIR_TOKENS, TaskSpec
from colorscout.config.recipe import Recipe
from colorscout.scoring.answers import validate_answers
from colorscout.scoring.probes import Features, ProbeTable
from colorscout.scoring.types import EvaluationResult, Scores
from colorscout.tasks.color.analysis.measurement import ScoredContexts
from colorscout.tasks.color.analysis.tables import compute_tables
from colorscout.tasks.color.batches import ColorBatches
from colorscout.tasks.color.bayes import compute_color_predictive
from colorscout.tasks.color.contexts import Contexts, draw_color_contexts, draw_counterfactual_lines
from colorscout.tasks.color.edit_metrics import create_color_scorer
from colorscout.tasks.color.language import language_scores
from colorscout.tasks.color.npz import to_color_arrays
from colorscout.tasks.color.ops import build_answer_table
from colorscout.tasks.color.probe import FITTED_PER_OP, probe_ops, probe_posterior
from colorscout.tasks.color.scores import summarize_scores
from colorscout.tasks.color.tokens import VOCABULARY
from colorscout.tasks.interface import Batches, ChunkScorer, CurveScorer, Task
from colorscout.tasks.streams import Stream


class ColorTask(Task[Contexts]):
    spec: TaskSpec
    vocabulary = class_count = VOCABULARY

    def __init__(self, spec: TaskSpec) -> None:
        self.spec, self.op_names = spec, spec.all_ops
        self.prompt_length = PAIR_TOKENS * (spec.examples + 1) - 2

    def check_definition(self) -> None:
        build_answer_table(self.spec)

    def draw_contexts(self, count: int, seed: int, stream: Stream) -> Contexts:
        return draw_color_contexts(self.spec, count, seed, stream)

    def create_batches(self, spec: Recipe, device: torch.device, is_validation: bool) -> Batches:
        return ColorBatches(spec, device, is_validation)

    def compute_predictive(self, contexts: Contexts) -> Tensor:
        return compute_color_predictive(self.spec, contexts)

    def score_contexts(self, contexts: Contexts, answers: ArrayLike | None) -> pd.DataFrame:
        return ScoredContexts(contexts, answers).context_table

    def evaluate_answers(
        self, contexts: Contexts, answers: ArrayLike | None, table_names: Container[str] | None = ()
    ) -> EvaluationResult:
        scored = ScoredContexts(contexts, answers)
        scores, tables = summarize_scores(scored.context_table), compute_tables(scored, table_names)
        return EvaluationResult(scores, tables, scored.to_context_scores())

    def create_curve_scorer(self, contexts: Contexts) -> CurveScorer:
        score_chunk = create_color_scorer(contexts)
        bayes_table = self.score_contexts(contexts, None)
        rows_by_op = bayes_table.groupby("op", observed=True).indices
        groups = {"": slice(None)} | {f"_{op}": rows for op, rows in rows_by_op.items()}

        def score_answers(answers: Tensor) -> dict[str, float]:
            measures = score_chunk(validate_answers(answers, contexts.answer_shape), slice(None))
            return {
                name + suffix: float(np.asarray(values)[rows].mean())
                for name, values in (measures | {"ceiling": bayes_table["ceiling"]}).items()
                for suffix, rows in groups.items()
            }

        return score_answers

    def create_chunk_scorer(self, contexts: Contexts) -> ChunkScorer:
        return create_color_scorer(contexts)

    def draw_counterfactuals(self, contexts: Contexts, seed: int) -> Contexts:
        return draw_counterfactual_lines(contexts, seed)

    def draw_probe_contexts(self, size: int | None) -> Contexts:
        return self.draw_contexts((size or FITTED_PER_OP) * len(self.spec.ops), 0, Stream.PROBE)

    def fit_probe(
        self, target: str, features: Features, fitted: Contexts, scored: Contexts
    ) -> ProbeTable:
        return (probe_ops if target == "op" else probe_posterior)(features, fitted, scored)

    def to_arrays(self, contexts: Contexts) -> dict[str, Any]:
        return to_color_arrays(contexts)

    def compute_model_scores(self, model: nn.Module, contexts: Contexts, spec: Recipe) -> Scores:
        if spec.loss != "all":
            return {}
        return {"language": language_scores(model, self.spec, contexts)}
