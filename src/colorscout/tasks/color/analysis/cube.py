"""Expected answers: the mean color of an answer distribution, seen down the cube's grey axis."""

import pandas as pd
import torch
from torch import Tensor

from colorscout.tasks.color.analysis.gap import select_hue_gap_rows
from colorscout.tasks.color.analysis.measurement import Measurement, ScoredChunk, ScoredContexts
from colorscout.tasks.color.colors import COLOR_COUNT, LEVEL_COUNT, project_cube
from colorscout.tasks.color.ops import decode_color
from colorscout.tasks.color.tokens import TOKEN_NAMES

CONTEXTS_PER_PANEL = 90


@Measurement
def expected_answers(scored: ScoredContexts) -> pd.DataFrame:
    """Return Bayes's mean color and the predictor's, for a fixed sample of confident contexts.

    Channels are from 0 to 1. Unlike elsewhere, answers are renormalised over the colors.
    """
    return _compute_mean_colors(scored, scored.confident, "op")


@Measurement
def expected_answers_by_hue_gap(scored: ScoredContexts) -> pd.DataFrame:
    """Return the columns of `expected_answers`, for the contexts of `hsvmix_by_hue_gap`."""
    return _compute_mean_colors(scored, select_hue_gap_rows(scored), "hue_gap")


def _compute_mean_colors(scored: ScoredContexts, rows: pd.DataFrame, key: str) -> pd.DataFrame:
    colors = decode_color(torch.arange(COLOR_COUNT)).double() / (LEVEL_COUNT - 1)

    def compute_columns(chunk: ScoredChunk) -> dict[str, Tensor]:
        columns = {}
        for predictor, probs in {"bayes": chunk.bayes, "model": chunk.predicted}.items():
            rgb = (probs @ colors / probs.sum(-1, keepdim=True)).T
            for name, values in zip("rgbxy", [*rgb, *project_cube(*rgb)], strict=True):
                columns[f"{predictor}_{name}"] = values.round(decimals=4)
        return columns

    sample = (
        rows.sample(frac=1, random_state=0).groupby(key, observed=True).head(CONTEXTS_PER_PANEL)
    )
    sample = sample.sort_values(key, kind="stable")[[key]]
    lines = scored.contexts[torch.tensor(sample.index.to_numpy())].to_prompts().tolist()
    sample["context"] = [" ".join(TOKEN_NAMES[token] for token in line) for line in lines]
    return scored.add_columns(sample, compute_columns).reset_index(drop=True)
