"""The gap to the ceiling, by the strength of the evidence and by hue."""

import colorsys

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from colorscout.tasks.color.analysis.measurement import (
    Measurement,
    ScoredChunk,
    ScoredContexts,
    compute_group_means,
)
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.grammar import UNIFORM_SOURCE
from colorscout.tasks.color.ops import ROUNDING_TOLERANCE, decode_color
from colorscout.tasks.color.thresholds import HUE_GAPS

HUE_POSTERIOR = 0.9


@Measurement
def gap_by_band(scored: ScoredContexts) -> pd.DataFrame:
    """Return scores by the posterior on the true op, with each band's share of the gap."""
    return _compute_gap_table(scored.context_table, "band")


@Measurement
def gap_by_noise(scored: ScoredContexts) -> pd.DataFrame:
    """Return the columns of `gap_by_band`, by the number of examples that another op answered."""
    op, source = scored.contexts.op[:, None], scored.contexts.source
    replaced = (source != op) & (source != UNIFORM_SOURCE)
    return _compute_gap_table(
        scored.context_table.assign(noisy_examples=replaced.sum(1).numpy()), "noisy_examples"
    )


@Measurement
def hsvmix_by_hue_gap(scored: ScoredContexts) -> pd.DataFrame:
    """Return scores by the angle between the query's hues, where the examples imply hsvmix."""
    table = compute_group_means(
        select_hue_gap_rows(scored), "hue_gap", ["eem", "kl", "ceiling", "gap"]
    )
    return table.assign(of_ceiling=table["eem"] / table["ceiling"])


@Measurement
def top_answer_agreement(scored: ScoredContexts) -> pd.DataFrame:
    """Return how often the top answer is Bayes's, by op, among all and confident contexts.

    Answers that tie for the top split the credit.
    """

    def compute_agreement(chunk: ScoredChunk) -> dict[str, Tensor]:
        is_bayes_top = chunk.bayes >= chunk.bayes.amax(-1, keepdim=True) - ROUNDING_TOLERANCE
        is_top = chunk.predicted == chunk.predicted.amax(-1, keepdim=True)
        return {"agreement": (is_top & is_bayes_top).sum(-1).double() / is_top.sum(-1)}

    table = scored.add_columns(scored.context_table, compute_agreement)
    scopes = {"all": table, "confident": table.loc[scored.confident.index]}
    tables = {
        among: compute_group_means(rows, "op", ["agreement"]) for among, rows in scopes.items()
    }
    return pd.concat(tables, names=["among"]).reset_index("among").reset_index(drop=True)


def select_hue_gap_rows(scored: ScoredContexts) -> pd.DataFrame:
    """Return the likely hsvmix contexts whose query has no grey, each with its `hue_gap`."""
    hsv = np.array(
        [colorsys.rgb_to_hsv(*c) for c in decode_color(torch.arange(COLOR_COUNT)).tolist()]
    )
    hue = np.where(hsv[:, 1] > 0, 360 * hsv[:, 0], np.nan)
    hue_difference = abs(
        hue[scored.contexts.a[:, -1].numpy()] - hue[scored.contexts.b[:, -1].numpy()]
    )
    # Rounded, since many pairs lie exactly on the edge of a bin.
    degrees = np.minimum(hue_difference, 360 - hue_difference).round(6)
    bins = pd.cut(degrees, [0, *HUE_GAPS.values()], right=False, labels=list(HUE_GAPS))
    table = scored.context_table.assign(hue_gap=bins)
    is_clear = (table["op"] == "hsvmix") & (table["posterior"].round(12) > HUE_POSTERIOR)
    return table[is_clear & table["hue_gap"].notna()]


def _compute_gap_table(context_table: pd.DataFrame, key: str) -> pd.DataFrame:
    table = compute_group_means(context_table, key, ["eem", "kl", "ceiling", "gap"])
    share, gap = table["contexts"] / len(context_table), context_table["gap"].mean()
    return table.assign(
        share=share,
        gap_share=share * table["gap"] / gap if abs(gap) > ROUNDING_TOLERANCE else np.nan,
    )
