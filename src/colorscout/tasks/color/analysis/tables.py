"""Every measurement of one predictor, from one pass of scoring."""

from collections.abc import Container

import pandas as pd
from numpy.typing import ArrayLike

from colorscout.tasks.color.analysis import cube, gap, leak
from colorscout.tasks.color.analysis.measurement import ScoredContexts
from colorscout.tasks.color.contexts import Contexts

MEASUREMENTS = (
    gap.gap_by_band,
    gap.gap_by_noise,
    gap.top_answer_agreement,
    gap.hsvmix_by_hue_gap,
    leak.leak_by_op,
    leak.leak_by_distance,
    leak.op_confusion,
    leak.op_overlap,
    cube.expected_answers,
    cube.expected_answers_by_hue_gap,
)


def analyze(contexts: Contexts, answers: ArrayLike | None = None) -> dict[str, pd.DataFrame]:
    """Return each measurement's table, by name. Without `answers`, analyse Bayes."""
    return compute_tables(ScoredContexts(contexts, answers))


def compute_tables(
    scored: ScoredContexts, names: Container[str] | None = None
) -> dict[str, pd.DataFrame]:
    """Return the tables of the measurements in `names`; with None, of all."""
    return {
        m.__name__: m.compute_table(scored)
        for m in MEASUREMENTS
        if names is None or m.__name__ in names
    }
