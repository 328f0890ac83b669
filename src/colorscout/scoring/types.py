"""The shapes of results. They are plain dictionaries, with the same keys in JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from numpy.typing import NDArray
lazy import pandas as pd

# The number of `contexts`, and each measure with its standard error, as in `kl` and `kl_se`.
type Scores = dict[str, Any]
type ContextScores = dict[str, NDArray[Any]]  # by measure, with one value for each context
type Tables = dict[str, pd.DataFrame]  # by the name of a measurement

MEASURE_TITLES = {"eem": "EEM", "kl": "KL", "loss": "loss"}
# These are None in the scores of any task but the color task.
EEM_KEYS = ("eem", "eem_se", "ceiling", "floor", "told_op", "gap", "skill", "pass_line")


class EvaluationResult(NamedTuple):
    scores: Scores
    tables: Tables
    context_scores: ContextScores


class Estimate(TypedDict):
    """A difference with its 95% interval, whose ends are NaN if there is none."""

    difference: float
    low: float
    high: float
    note: str | None


class Difference(Estimate):
    first: float
    second: float
    verdict: str
    seeds_needed: NotRequired[int | None]  # to detect a difference of this size between arms


class Comparison(TypedDict, total=False):
    """The result of `compare`. Every difference is the second side minus the first."""

    kind: str  # "arms" or "runs"
    first: str
    second: str
    eem: Difference | None
    kl: Difference
    loss: Difference  # not for the color task
    by_op: dict[str, dict[str, Any]]
    differences: dict[str, dict[str, Any]]  # in settings
    warnings: list[str]
    # Of two arms:
    method: str
    seeds: dict[str, list[int]]
    language: dict[str, Difference]
    # Of two runs:
    contexts: int
    clusters: int
    movement: dict[str, dict[str, float]]
    top_answers: dict[str, Any]
    mcnemar: dict[str, dict[str, float]]
    boundary: dict[str, dict[str, Any] | None]


def list_measures(scores: Mapping[str, Any]) -> list[str]:
    """Return the keys of `MEASURE_TITLES` that have a value in a result or a comparison."""
    return [measure for measure in MEASURE_TITLES if scores.get(measure) is not None]
