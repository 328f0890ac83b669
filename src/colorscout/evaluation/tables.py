"""A scout's results as rows and tidy tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import pandas as pd

from colorscout.config.base import Settings
from colorscout.config.criteria import COLOR_COLUMNS, KL_COLUMNS, SEQUENCE_COLUMNS, parse_criterion
from colorscout.config.evaluation import parse_draw
from colorscout.config.recipe import SEED_KEYS
from colorscout.errors import UserError
from colorscout.evaluation.cost import Cost, compute_cost, read_cumulative_curve
from colorscout.evaluation.criteria import (
    apply_criteria,
    combine_verdicts,
    list_criteria,
    measure_columns,
)
from colorscout.evaluation.runs import LabelledRun, select_runs
from colorscout.formatting import format_setting
from colorscout.scoring.types import list_measures
from colorscout.store.manifest import Manifest
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store

type Row = dict[str, Any]  # the columns below, and "settings"

# `steps`, `lines`, `seconds` and `dollars` are up to the weights that were scored.
RUN_SCORES = (*COLOR_COLUMNS[:2], *KL_COLUMNS, *COLOR_COLUMNS[2:])  # KL comes right after EEM
RUN_COLUMNS = (
    "label",
    "id",
    "arm",
    "round",
    "seed",
    "steps",
    *RUN_SCORES,
    *Cost._fields,
    "criteria_met",
)
# Means over the `seeds` that have scores, and their standard deviations. `failed` counts the rest.
ARM_COLUMNS = (
    *("arm", "seeds", "failed", "steps", "eem", "eem_sd", "kl", "kl_sd"),
    *("gap", "ceiling", "pass_line", "passed", "screened", "criteria_met", "seeds_met"),
)
# Only rows of a sequence task have these. Their `eem`, and what depends on it, is None.
LOSS_COLUMNS = {"run": SEQUENCE_COLUMNS, "arm": ("loss", "loss_sd", "bayes_loss")}


def results(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    *,
    on: str | None = None,
    draw: str = "test",
    by: str = "run",
) -> list[Any]:
    """Return a row for each finished run of `scout`, or with `by="arm"`, for each arm.

    Scores are on `draw`, under the scout's evaluation `on`.
    """
    return build_rows(by, select_runs(scout, Store(store), on, parse_draw(draw))[1])


def build_rows(by: str, runs: Sequence[LabelledRun]) -> list[Any]:
    """Return a row for each finished run, or for each arm, according to `by`."""
    done = [run for run in runs if run.state == "done"]
    if by not in ("run", "arm"):
        raise UserError(f"results go by run or by arm, not by {by!r}")
    if by == "run":
        return list(map(build_run_row, done))
    return [build_arm_row(name, arm_runs, runs) for name, arm_runs in group_by_arm(done).items()]


def table(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    *,
    on: str | None = None,
    draw: str = "test",
    by: str = "run",
) -> pd.DataFrame:
    """Return `results` as a DataFrame, with a column for each setting that varies in the scout."""
    runs = select_runs(scout, Store(store), on, parse_draw(draw))[1]
    columns, rows = build_flat_table(by, runs)
    return pd.DataFrame(rows, columns=columns)


def build_flat_table(by: str, runs: Sequence[LabelledRun]) -> tuple[list[str], list[list[Any]]]:
    """Return the headings and the cells of `build_rows`, with a column for each varying setting."""
    rows, columns = build_rows(by, runs), list(ARM_COLUMNS if by == "arm" else RUN_COLUMNS)
    keys = [
        key
        for key in find_varying_keys(run.entry.settings for run in runs)
        if key not in (*columns, "seed")
    ]
    if not all(run.entry.is_color_task for run in runs):
        columns += LOSS_COLUMNS[by]
    columns += list_criteria_columns(runs[0].manifest, [*columns, *keys]) if runs else []
    headings = columns + [f"settings.{key}" if key in columns else key for key in keys]
    return headings, [
        [*map(row.get, columns), *(to_table_cell(row["settings"].get(key)) for key in keys)]
        for row in rows
    ]


def curves(scout: ScoutLike, store: str | Path = DEFAULT_STORE) -> pd.DataFrame:
    """Return a row for each evaluation step of each run, with the settings that vary.

    A setting that is also a column of the curve, such as `lr`, is called `settings.lr`.
    """
    runs = select_runs(scout, Store(store))[1]
    keys = [key for key in find_varying_keys(run.entry.settings for run in runs) if key != "seed"]
    rows = [
        {"label": run.label, **run.entry.model_dump(include={"id", "arm", "round", "seed"})}
        | {
            f"settings.{k}" if k in point else k: to_table_cell(run.entry.settings.get(k))
            for k in keys
        }
        | point
        for run in runs
        for point in read_cumulative_curve(run.stored)
    ]
    return (
        pd.DataFrame(rows) if rows else pd.DataFrame(columns=["label", "arm", "step", "eem", "kl"])
    )


def build_run_row(run: LabelledRun) -> Row:
    """Return the scores, the cost, the verdict and the settings of a finished run."""
    scores = run.get_scores()
    row = {
        "label": run.label,
        **run.entry.model_dump(include={"id", "arm", "round", "seed"}),
        "steps": _get_scored_step(run),
        **{key: scores[key] for key in (*RUN_SCORES, *LOSS_COLUMNS["run"]) if key in scores},
        **compute_cost(run.stored, run.evaluation.step)._asdict(),
    }
    row |= measure_columns(run, row)
    verdict = combine_verdicts([result.is_met for result in apply_criteria(run, row)])
    return row | {"criteria_met": verdict, "settings": run.entry.settings}


def group_by_arm(runs: Iterable[LabelledRun]) -> dict[str, list[LabelledRun]]:
    """Return each arm's distinct runs. Runs that differ in more than their seeds are split up."""
    arms: dict[str, dict[str, LabelledRun]] = defaultdict(dict)
    for run in runs:
        arms[run.entry.arm].setdefault(run.entry.id, run)
    groups: dict[str, list[LabelledRun]] = {}
    for name, arm_runs in arms.items():
        setups = {
            (r.entry.setup, r.entry.settings.get("evaluation.contexts"))
            for r in arm_runs.values()
            if r.entry.setup
        }
        groups |= (
            {r.label: [r] for r in arm_runs.values()}
            if len(setups) > 1
            else {name: [*arm_runs.values()]}
        )
    return groups


def build_arm_row(name: str, runs: Sequence[LabelledRun], all_runs: Iterable[LabelledRun]) -> Row:
    """Return the means of an arm's scored `runs`. Its failures are counted among `all_runs`."""
    failed_ids = {run.entry.id for run in all_runs if run.entry.arm == name and run.has_failed}
    scores = [run.get_scores() for run in runs]
    row: Row = dict.fromkeys(ARM_COLUMNS) | {
        "arm": name,
        "seeds": len(runs),
        "failed": len(failed_ids),
        "steps": _get_scored_step(runs[0]),
        "screened": any(run.entry.screen for run in runs),
    }
    for measure in list_measures(scores[0]):
        values = [run_scores[measure] for run_scores in scores]
        row |= {measure: statistics.fmean(values), f"{measure}_sd": _compute_deviation(values)}
    row |= {
        key: scores[0][key] for key in ("ceiling", "pass_line", "bayes_loss") if key in scores[0]
    }
    if row["eem"] is not None:
        row["gap"] = statistics.fmean(run_scores["gap"] for run_scores in scores)
        row["passed"] = sum(run_scores["eem"] >= run_scores["pass_line"] for run_scores in scores)
    run_rows = list(map(build_run_row, runs)) if list_criteria(runs[0]) else []
    verdicts = [run_row["criteria_met"] for run_row in run_rows]
    if any(verdict is not None for verdict in verdicts):
        row["criteria_met"] = combine_verdicts(verdicts + [False] * len(failed_ids))
        row["seeds_met"] = verdicts.count(True)
    for key in list_criteria_columns(runs[0].manifest, row):
        values = [run_row[key] for run_row in run_rows]
        row[key] = None if None in values else statistics.fmean(values)
    return row | {"settings": get_shared_settings(runs)}


def list_criteria_columns(manifest: Manifest, excluded: Container[str] = ()) -> list[str]:
    """Return the distinct columns that the scout's criteria name, without those in `excluded`."""
    names = (name for text in manifest.criteria for name in parse_criterion(text).columns)
    return [name for name in dict.fromkeys(names) if name not in excluded]


def get_shared_settings(runs: Sequence[LabelledRun]) -> Settings:
    """Return the settings that `runs` share. A parent that differs by seed is `trunk-s{seed}`."""
    settings = {k: v for k, v in runs[0].entry.settings.items() if k != "seed"}
    for key in find_varying_keys(run.entry.settings for run in runs):
        if key in SEED_KEYS:
            settings.pop(key, None)
        elif key in ("donor", "start.run"):
            settings[key] = f"{str(settings[key]).rpartition('-s')[0]}-s{{seed}}"
    return settings


def find_varying_keys(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ among `settings`, ignoring any empty table."""
    nonempty = [run_settings for run_settings in settings if run_settings]
    keys = dict.fromkeys(key for run_settings in nonempty for key in run_settings)
    return [
        key
        for key in keys
        if any(run_settings.get(key) != nonempty[0].get(key) for run_settings in nonempty)
    ]


def to_table_cell(value: Any) -> Any:
    """Return a list as text, so that a column of them can be grouped; and any other value as is."""
    return format_setting(value) if isinstance(value, list) else value


def _get_scored_step(run: LabelledRun) -> int:
    return run.entry.steps if run.evaluation.step is None else run.evaluation.step


def _compute_deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else math.nan
