"""All that a store holds of one scout, as tidy tables."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from colorscout.config.color_task import TaskSpec
from colorscout.config.evaluation import Draw
from colorscout.config.task import AnyTaskSpec
from colorscout.errors import UserError
from colorscout.evaluation.arms import compare_arms, compute_transplant_effects
from colorscout.evaluation.comparison import compare_sides
from colorscout.evaluation.cost import read_curve_from_trunk
from colorscout.evaluation.criteria import apply_criteria
from colorscout.evaluation.runs import LabelledRun, list_runs, select_runs
from colorscout.evaluation.tables import RUN_SCORES, Row, build_arm_row, build_run_row, group_by_arm
from colorscout.files import glob_non_hidden
from colorscout.launch.lr_finder import LrSearchResult
from colorscout.report.inspections import Inspections, load_inspections
from colorscout.scoring.types import Comparison
from colorscout.store.documents import CorruptFileError, read_document
from colorscout.store.manifest import Manifest
from colorscout.store.store import ScoutLike, Store

COST_COLUMNS = ["seconds", "dollars", "own_seconds", "own_dollars"]
ENTRY_COLUMNS = ["label", "id", "arm", "round", "seed", "steps", "state", "task"]


@dataclass(frozen=True)
class Pool:
    """Finished runs of the color task on one condition, best first, whose analyses are averaged."""

    task: str
    analyses: dict[str, dict[str, pd.DataFrame]]  # label → measurement → table

    def concatenate_tables(self, measurement: str) -> pd.DataFrame:
        """Return the runs' tables of `measurement`, longest first, so that groups are in order."""
        tables = [t[measurement].assign(run=label) for label, t in self.analyses.items()]
        tables.sort(key=len, reverse=True)
        return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)

    def compute_means(self, measurement: str, *keys: str) -> pd.DataFrame:
        """Return the mean of `measurement` over the runs, for each value of `keys`."""
        groups = self.concatenate_tables(measurement).groupby(
            list(keys), sort=False, as_index=False
        )
        return groups.mean(numeric_only=True)

    @property
    def source(self) -> str:
        """The sentence that ends a caption, which names the runs."""
        first, *others = self.analyses
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        return f"Mean of {', '.join([first, *others[:5]])}{more}." if others else f"From {first}."


@dataclass
class ReportData:
    """The tables that the report of one family of tasks is drawn from."""

    manifest: Manifest
    on: str | None
    draw: Draw
    is_color_task: bool  # a scout's other tasks are reported apart from it
    members: list[LabelledRun]  # every run of those tasks, finished or not
    missing: list[str] = field(default_factory=list)  # what had to be left out, in sentences
    arms: dict[str, list[LabelledRun]] = field(default_factory=dict)  # scored; best first
    arm_rows: list[Row] = field(default_factory=list)
    runs: pd.DataFrame = field(default_factory=pd.DataFrame)  # one row a run
    criteria: pd.DataFrame = field(default_factory=pd.DataFrame)  # by run and criterion
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)  # one row for each evaluation step
    evaluations: pd.DataFrame = field(default_factory=pd.DataFrame)  # by run, evaluation and op
    inspections: Inspections = field(default_factory=Inspections)
    pools: list[Pool] = field(default_factory=list)
    lr_results: list[LrSearchResult] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    transplants: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def title(self) -> str:
        return self.manifest.title or self.manifest.name

    @property
    def measures(self) -> dict[str, str]:
        """The axis titles of the two measures that figures show, by column."""
        return ({"eem": "EEM"} if self.is_color_task else {"loss": "loss (nats)"}) | {
            "kl": "KL (nats)"
        }

    @property
    def score(self) -> str:
        """The measure that is shown beside KL."""
        return next(iter(self.measures))

    @property
    def bayes_score(self) -> str:
        """The column that holds Bayes's value of `score`."""
        return "ceiling" if self.is_color_task else "bayes_loss"

    @property
    def measure_names(self) -> str:
        """Both measures, for a title."""
        return "EEM and KL" if self.is_color_task else "KL and loss"

    @property
    def where(self) -> str:
        """What the final scores are of."""
        return f"the {self.draw} draw" + (f", under the evaluation {self.on}" if self.on else "")

    @property
    def done(self) -> pd.DataFrame:
        """The distinct runs of each arm that have scores, with the best arm first."""
        labels = [run.label for runs in self.arms.values() for run in runs]
        return self.runs.set_index("label", drop=False).loc[labels].reset_index(drop=True)

    @property
    def arm_names(self) -> list[str]:
        """In the scout's order, which gives each its color."""
        return list(self.runs["arm"].unique())

    @contextmanager
    def record_missing(self, subject: str) -> Iterator[None]:
        """Turn a `UserError` in the block into a sentence of `missing` about `subject`."""
        try:
            yield
        except CorruptFileError:
            raise
        except UserError as error:
            self.missing.append(f"{subject}: {error}.")


def load_report_data(
    scout: ScoutLike,
    root: str | Path,
    on: str | None = None,
    draw: Draw = "test",
    on_stage: Callable[[str], None] = lambda text: None,
) -> list[ReportData]:
    """Return the data of the runs on the color task, if any, and of those of other tasks."""
    store = Store(root)
    manifest = select_runs(scout, store, on)[0]
    runs = [run.select_evaluation(on, draw) for run in list_runs(manifest, store)]
    runs.sort(key=lambda run: run.entry.round)
    lr_results = _read_lr_results(manifest, store)
    if not (store.has_manifest(manifest) or lr_results or any(run.stored.has_spec for run in runs)):
        raise UserError(
            f"{manifest.name} has not been run in the store {store.root}, so there is no report"
        )
    parts = []
    for is_color_task in dict.fromkeys(run.entry.is_color_task for run in runs):
        members = [run for run in runs if run.entry.is_color_task == is_color_task]
        data = ReportData(manifest, on, draw, is_color_task, members)
        parts.append(data)
        data.lr_results = [
            r for r in lr_results if any(r["arm"] == run.entry.arm for run in members)
        ]
        finished = [run for run in members if run.state == "done"]
        data.inspections = load_inspections(manifest, finished, data.record_missing, on_stage)
        on_stage("reading the scores")
        _add_scores(data)
        _add_evaluations(data, on_stage)
        if is_color_task:
            _add_pools(data)
    on_stage("comparing")
    _add_comparisons(parts, runs)
    return parts


def _add_scores(data: ReportData) -> None:
    rows, scored = {}, []
    for run in data.members:
        if run.state != "done":
            data.missing.append(f"{run.label} {run.missing_reason}.")
            continue
        with data.record_missing(f"{run.label} is not scored"):
            rows[run.label] = build_run_row(run) | run.get_scores().get("language", {})
            scored.append(run)
    _add_ranked_arms(data, scored)
    # The runs of an arm that differ in more than their seeds each count as an arm.
    arm_names = {
        run.label: name for name, runs in group_by_arm(data.members).items() for run in runs
    }
    records = [
        _describe_run(run, arm_names.get(run.label, run.entry.arm), rows.get(run.label, {}))
        for run in data.members
    ]
    columns = [*ENTRY_COLUMNS, *COST_COLUMNS, *RUN_SCORES, *(key for row in records for key in row)]
    data.runs = pd.DataFrame(records, columns=list(dict.fromkeys(columns)))
    data.criteria = pd.DataFrame(
        {"label": run.label, "arm": arm, "seed": run.entry.seed}
        | result._asdict()
        | {key: rows[run.label][key] for key in data.measures}
        for arm, runs in data.arms.items()
        for run in runs
        for result in apply_criteria(run, rows[run.label])
    )
    data.curves = pd.DataFrame(
        {key: row[key] for key in ("label", "arm", "round", "seed", "task")} | point
        for row, run in zip(records, data.members, strict=True)
        for point in read_curve_from_trunk(run.stored)
    )
    if "task_loss" in data.curves:  # a run with no auxiliary loss logs only `train_loss`
        data.curves["task_loss"] = data.curves["task_loss"].fillna(data.curves["train_loss"])
    data.transplants = pd.DataFrame(compute_transplant_effects(scored))


def describe_task(task: AnyTaskSpec) -> str:
    """Return the name of `task` in a report."""
    return (
        "the center condition"
        if task.get_effective_settings() == TaskSpec().get_effective_settings()
        else str(task)
    )


def _add_ranked_arms(data: ReportData, scored: list[LabelledRun]) -> None:
    """Order the arms by task, then by the share of seeds that failed, then by validation KL."""
    arms = group_by_arm(scored)
    rows = {name: build_arm_row(name, runs, data.members) for name, runs in arms.items()}
    tasks = {name: describe_task(runs[0].evaluation.task) for name, runs in arms.items()}
    task_order = list(dict.fromkeys(tasks.values()))

    def compute_rank(name: str) -> tuple[int, float, float]:
        failed_share = rows[name]["failed"] / (rows[name]["failed"] + rows[name]["seeds"])
        return task_order.index(tasks[name]), failed_share, _get_validation_kl(arms[name])

    names = sorted(arms, key=compute_rank)
    data.arms, data.arm_rows = {name: arms[name] for name in names}, [rows[name] for name in names]


def _get_validation_kl(runs: list[LabelledRun]) -> float:
    """Return the mean validation KL, which ranks arms. The test draw is not for selection."""
    try:
        return fmean(
            run.select_evaluation(run.overrides, "validation").get_scores()["kl"] for run in runs
        )
    except UserError:
        return math.inf


def _describe_run(run: LabelledRun, arm: str, scores: dict[str, Any]) -> dict[str, Any]:
    row = (
        run.entry.model_dump(include={*ENTRY_COLUMNS})
        | scores
        | {"label": run.label, "state": run.state}
    )
    row |= {"arm": arm, "task": None}
    if run.stored.has_spec:
        row["task"] = describe_task(run.evaluation.task if scores else run.stored.read_spec().task)
    if run.state in ("done", "failed"):
        row |= {
            f"own_{k}": run.stored.read_result().get(k, math.nan) for k in ("seconds", "dollars")
        }
    elif curve := run.stored.curve():
        row["own_seconds"] = curve[-1]["seconds"]
    return row


def _read_lr_results(manifest: Manifest, store: Store) -> list[LrSearchResult]:
    """Return the LR finder's results that still apply. A change of `lr` does not outdate one."""
    arm_keys = {(e.arm, key) for e in manifest.runs.values() for key in (e.id, e.rateless)}
    results = map(
        read_document, glob_non_hidden(store.get_lr_finder_directory(manifest.key), "*.json")
    )
    arms = {key: arm for arm, key in arm_keys if key}
    return [
        result | {"arm": result["arm"] if (result["arm"], key) in arm_keys else arms[key]}
        for result in results
        if (key := result.get("rateless") or result["id"]) in arms
    ]


def _add_evaluations(data: ReportData, on_stage: Callable[[str], None]) -> None:
    rows, keys = [], [*data.measures, data.bayes_score, *["gap"] * data.is_color_task]
    for name in data.manifest.evaluations:
        on_stage(f"evaluating {name}")
        for arm, runs in data.arms.items():
            with data.record_missing(f"{arm} is not scored under the evaluation {name}"):
                scores: dict[str, Any] = {
                    r.label: r.select_evaluation(name, data.draw).get_scores() for r in runs
                }
                rows += [
                    {"evaluation": name, "arm": arm, "label": label, "op": op}
                    | {key: means[key] for key in keys}
                    for label, run_scores in scores.items()
                    for op, means in {"all": run_scores, **run_scores.get("by_op", {})}.items()
                ]
    data.evaluations = pd.DataFrame(rows)


def _add_comparisons(parts: list[ReportData], runs: list[LabelledRun]) -> None:
    by_label = {run.label: run for run in runs}
    for first, second in parts[0].manifest.compare:
        arms = [[run for run in runs if run.entry.arm == arm] for arm in (first, second)]
        owners = (p for p in parts if any(first in (run.label, run.entry.arm) for run in p.members))
        with (data := next(owners, parts[0])).record_missing(
            f"{first} and {second} are not compared"
        ):
            if first in by_label and second in by_label:
                comparison = compare_sides(by_label[first], by_label[second])
            elif all(arms):
                comparison = compare_arms(*arms)
            else:
                raise UserError("they are not two labels, or two arms, of this scout")
            data.comparisons.append({"first": first, "second": second, **comparison})


def _add_pools(data: ReportData) -> None:
    """Add one pool for each task among the runs that the scout's `pool` globs match."""
    globs, by_task = data.manifest.pool or ("*",), defaultdict[str, dict[str, Any]](dict)
    scored = [run for runs in data.arms.values() for run in runs]
    pooled_runs = {r.entry.id: r for r in reversed(scored) if r.matches_any(globs)}
    for run in sorted(pooled_runs.values(), key=lambda run: _get_validation_kl([run])):
        with data.record_missing(f"{run.label} is not pooled"):
            if not (tables := run.get_analysis()):
                raise UserError("it has neither an analysis nor weights")
            by_task[describe_task(run.evaluation.task)][run.label] = tables
    data.missing += [
        f"No finished run matches the pool's {glob!r}."
        for glob in data.manifest.pool
        if not any(run.matches_any([glob]) for run in scored)
    ]
    data.pools = [
        Pool(task, by_task[task]) for task in data.runs["task"].unique() if task in by_task
    ]
