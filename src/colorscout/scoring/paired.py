"""The paired comparison of two predictors' scores on the same contexts."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from colorscout.scoring.statistics import TIE_TOLERANCE, get_verdict, run_cluster_bootstrap
from colorscout.scoring.types import Comparison, ContextScores


def compare_paired_scores(
    first: ContextScores,
    second: ContextScores,
    measures: Sequence[str],
    clusters: NDArray[np.int64],  # (n,): contexts with the same value are resampled together
    op_masks: dict[str, NDArray[np.bool_]],  # (n,) each: the groups of `by_op`
) -> Comparison:
    """Return each measure's mean difference, its interval, and its counts of wins and losses."""
    with np.errstate(invalid="ignore"):  # two infinite KLs have no difference
        differences = np.column_stack([second[m] - first[m] for m in measures])
    masks = {"all": np.ones(len(clusters), bool)} | op_masks
    estimates = run_cluster_bootstrap(differences, clusters, np.column_stack([*masks.values()]))
    groups: dict[str, Any] = {}
    for (name, mask), group_estimates in zip(masks.items(), estimates, strict=True):
        groups[name] = {"contexts": int(mask.sum())}
        for measure, estimate in zip(measures, group_estimates, strict=True):
            means = label_sides(first[measure][mask].mean(), second[measure][mask].mean())
            groups[name][measure] = means | estimate | {"verdict": get_verdict(estimate)}
    movement = {
        measure: _count_wins(column if measure == "eem" else -column)
        for measure, column in zip(measures, differences.T, strict=True)
    }
    details = {"clusters": len(np.unique(clusters)), "by_op": groups, "movement": movement}
    return cast(Comparison, {"eem": None} | groups.pop("all") | details)


def label_sides(first: Any, second: Any) -> dict[str, Any]:
    """Return two scalars as Python numbers, under the keys "first" and "second"."""
    return {"first": np.asarray(first).item(), "second": np.asarray(second).item()}


def _count_wins(improvements: NDArray[np.float64]) -> dict[str, Any]:
    wins, losses = (int((sign * improvements > TIE_TOLERANCE).sum()) for sign in (1, -1))
    ties, mean_absolute = len(improvements) - wins - losses, float(np.abs(improvements).mean())
    return {"wins": wins, "ties": ties, "losses": losses, "mean_absolute": mean_absolute}
