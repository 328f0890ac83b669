"""Whether a finished run meets its scout's criteria."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from colorscout.config.criteria import (
    CHANGE_COLUMNS,
    OPERATORS,
    PASS_LINE_CRITERION,
    PROBE_COLUMN,
    REMOVAL_COLUMNS,
    Criterion,
    parse_criterion,
)
from colorscout.config.scout import matches_glob
from colorscout.errors import UserError
from colorscout.evaluation.runs import LabelledRun
from colorscout.plain_data import is_number
from colorscout.store.documents import CorruptFileError


class CriterionResult(NamedTuple):
    criterion: Criterion
    value: float | None
    limit: float | None
    is_met: bool | None  # None if the run lacks the value or the limit


def list_criteria(run: LabelledRun) -> list[Criterion]:
    """Return the scout's criteria; or if it has none, those that the run's task has by default."""
    texts = run.manifest.criteria or (PASS_LINE_CRITERION,) * run.entry.is_color_task
    return list(dict.fromkeys(map(parse_criterion, texts)))


def measure_columns(run: LabelledRun, row: Mapping[str, Any]) -> dict[str, float | None]:
    """Return each column that the criteria name and `row` lacks; None if `run` cannot have it."""
    values: dict[str, float | None] = {}
    for criterion in list_criteria(run):
        for name in criterion.columns:
            if name not in row:
                is_upper_limit = criterion.is_upper_limit == (name == criterion.column)
                try:
                    values[name] = _measure_column(run, name, is_upper_limit)
                except CorruptFileError:
                    raise
                except UserError:  # such as a run without weights; the report gives the cause
                    values[name] = None
    return values


def apply_criteria(run: LabelledRun, row: Mapping[str, Any]) -> list[CriterionResult]:
    """Return the result of each criterion, given the run's `row` of `results`."""
    results = []
    for criterion in list_criteria(run):
        value, limit = (
            row[operand] if isinstance(operand, str) else operand
            for operand in (criterion.column, criterion.limit)
        )
        is_known = all(x is not None and not math.isnan(x) for x in (value, limit))
        is_met = bool(OPERATORS[criterion.comparison](value, limit)) if is_known else None
        results.append(CriterionResult(criterion, value, limit, is_met))
    return results


def combine_verdicts(verdicts: list[bool | None]) -> bool | None:
    """Return False if any verdict is; or else None if any is unknown or there are none."""
    if False in verdicts:
        return False
    return True if verdicts and None not in verdicts else None


def _measure_column(run: LabelledRun, name: str, is_upper_limit: bool) -> float | None:
    if name in REMOVAL_COLUMNS:
        return (run.get_removal() or {}).get(name)
    if name in CHANGE_COLUMNS:
        return _compute_change(run, name.removesuffix("_change"))
    if name == PROBE_COLUMN:
        if run.entry.is_color_task or not run.matches_any(run.manifest.probe):
            return None
        rows = run.get_inspection("probe")["rows"]
        return [row["r2"] for row in rows if row["layer"] != "all"][-1]
    setting = run.entry.settings.get(name)
    if is_number(setting):
        return setting
    glob, _, score = name.rpartition(".")
    values: list[Any] = [
        run.select_evaluation(evaluation, run.draw).get_scores().get(score)
        for evaluation in run.manifest.evaluations
        if matches_glob(glob, evaluation)
    ]
    if not values or None in values:
        return None
    return max(values) if is_upper_limit else min(values)


def _compute_change(run: LabelledRun, score: str) -> float | None:
    """Return the run's `score` minus that of the baseline's run of the same seed, if there is one.

    EEM and the loss depend on the task, so they are compared only on the same one.
    """
    if not (baseline := run.find_baseline()) or baseline.entry.id == run.entry.id:
        return None
    tasks = [side.evaluation.task.get_effective_settings() for side in (run, baseline)]
    values: list[Any] = [side.get_scores().get(score) for side in (run, baseline)]
    if None in values or (score in ("eem", "loss") and tasks[0] != tasks[1]):
        return None
    return float(values[0] - values[1])
