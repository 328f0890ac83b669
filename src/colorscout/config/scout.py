"""Scouts: labelled runs, with the evaluations and comparisons that are asked of them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from colorscout.components.component import Component
from colorscout.config.base import USER_CONTEXT, Real, Settings, Spec, flatten_table, resolve_step
from colorscout.config.checks import check_memory
from colorscout.config.color_task import COLOR_SETTINGS, TaskSpec
from colorscout.config.criteria import (
    CHANGE_COLUMNS,
    COLOR_COLUMNS,
    KL_COLUMNS,
    MAX_CRITERIA,
    PROBE_COLUMN,
    REMOVAL_COLUMNS,
    SEQUENCE_COLUMNS,
    TRAINING_COLUMNS,
    check_column,
    parse_criterion,
)
from colorscout.config.dopesheet import Dopesheet
from colorscout.config.dopesheet_csv import load_dopesheet
from colorscout.config.evaluation import EvaluationOverrides, ResolvedEvaluation
from colorscout.config.recipe import DOPESHEET_KEYS
from colorscout.config.run import RunSpec
from colorscout.config.trust import trust_spec
from colorscout.errors import UserError, format_suggestion
from colorscout.files import compute_digest, list_bundled_files
from colorscout.plain_data import is_number

MAX_NAME_LENGTH = 500
INSPECTION_KEYS = ("attention", "patching", "heads")  # of `[report]`


class Screen(Spec):
    """Successive halving: at each step in `at`, the best fraction `keep` of a group continues."""

    at: tuple[Any, ...] = Field(min_length=1, max_length=20)  # steps, or fractions of each run
    keep: Annotated[Real, Field(gt=0, le=1)] = 0.5
    group: str = ""  # the runs that compete; a scout's file makes one group of each arm

    def resolve_steps(self, first: int, last: int) -> list[int]:
        """Return `at` as steps, which must lie between the steps `first` and `last`."""
        steps = [resolve_step(value, last) for value in self.at]
        if steps != sorted(set(steps)) or not first < steps[0] <= steps[-1] < last:
            raise UserError(
                f"screen.at gives the steps {steps}; they should rise, and lie between the run's "
                f"start at {first:,} and its end at {last:,}"
            )
        return steps


@dataclass(frozen=True)
class ScoutRun:
    """A run's settings, with its arm and its round in a scout."""

    arm: str
    spec: RunSpec
    round: int = 1
    screen: Screen | None = None
    sheet_names: dict[str, str] = field(default_factory=dict, compare=False)  # by setting

    def __post_init__(self) -> None:
        check_name(self.arm)
        if isinstance(self.screen, dict):
            object.__setattr__(self, "screen", Screen.parse({"group": self.arm} | self.screen, ""))
        try:
            if self.screen:
                self.screen.resolve_steps(self.spec.first_step, self.spec.steps)
        except UserError as error:
            raise UserError(f"{self.label}: {error}") from None

    @property
    def label(self) -> str:
        return f"{self.arm}-s{self.spec.seed}"


def _wrap_string(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """A scout's `[report]` table."""

    criteria: Annotated[tuple[str, ...], BeforeValidator(_wrap_string)] = ()
    """Inequalities on the columns of `results`."""
    baseline: str | None = None
    """The arm that `kl_change` and the task cost are measured against."""
    pool: tuple[str, ...] = ()
    """Globs of the runs that the gap and leak figures average; by default, all."""
    compare: tuple[tuple[str, str], ...] = ()
    """Pairs of arms, or of runs."""
    probe: tuple[str, ...] = ()
    """Globs of the runs to probe."""
    probe_targets: tuple[Literal["op", "posterior", "belief"], ...] = ()
    """`op`, `posterior` or `belief`; by default, the task's first."""
    attention: tuple[str, ...] = ()
    """Globs of the runs whose mean attention patterns to draw."""
    patching: tuple[str, ...] = ()
    """Globs of the runs to patch, by layer and position."""
    heads: tuple[str, ...] = ()
    """Globs of the runs whose heads to ablate."""
    removal: str | None = None
    """The op whose removal along the first axis to measure."""
    removal_runs: tuple[str, ...] = ("*",)
    """Globs of the runs to measure it for."""
    removal_by: tuple[tuple[str, str], ...] = ()
    """Pairs of a glob of runs, and the evaluation that removes the op from them."""


@dataclass(frozen=True)
class Scout(ReportOptions):
    """An experiment: its runs, and what to evaluate, compare and report."""

    name: str
    runs: tuple[ScoutRun, ...]
    title: str = ""
    unselected_runs: tuple[ScoutRun, ...] = ()  # the rest, if `runs` were selected
    evaluations: dict[str, EvaluationOverrides] = field(default_factory=dict)
    path: Path | None = None  # of its file
    is_trial: bool = False  # made with overrides
    order: tuple[str, ...] = ()  # of all its labels

    def __post_init__(self) -> None:
        evaluations = {
            n: EvaluationOverrides.parse(e, f"evaluation {n!r}", USER_CONTEXT)
            for n, e in self.evaluations.items()
        }
        object.__setattr__(self, "evaluations", evaluations)
        object.__setattr__(self, "runs", tuple(self.runs))
        object.__setattr__(self, "criteria", tuple(_wrap_string(self.criteria)))
        for label, count in Counter(run.label for run in self.runs).items():
            if count > 1:
                raise UserError(
                    f"{count} runs are labelled {label!r}; give each arm its own name and distinct "
                    'seeds, and put each swept key in the name, as in "sweep-{lr}"'
                )
        if not self.order:  # a selection was validated with its whole scout
            for run in self.runs:
                self.resolve_evaluations(run)
            try:
                self._check_criteria()
                self._check_glob_directions()
            except UserError as error:
                raise UserError(f"[report] criteria: {error}") from None

    def _check_criteria(self) -> None:
        """Raise if a criterion is malformed, or names a column that no run can have."""
        if len(self.criteria) > MAX_CRITERIA:
            raise UserError(f"{len(self.criteria)} criteria is past the limit of {MAX_CRITERIA}")
        is_color = {isinstance(run.spec.task, TaskSpec) for run in self.runs}
        if self.is_trial:  # its overrides may have replaced the task that the criteria are for
            is_color = {True, False}
        scores = KL_COLUMNS + COLOR_COLUMNS * (True in is_color)
        scores += SEQUENCE_COLUMNS * (False in is_color)
        columns = [
            *scores,
            *TRAINING_COLUMNS,
            *(REMOVAL_COLUMNS if self.removal else ()),
            *([PROBE_COLUMN] if self.probe and False in is_color else ()),
            *(c for c in CHANGE_COLUMNS if self.baseline and c.removesuffix("_change") in scores),
        ]
        for name in (name for text in self.criteria for name in parse_criterion(text).columns):
            glob, _, score = name.rpartition(".")
            if glob and any(matches_glob(glob, evaluation) for evaluation in self.evaluations):
                check_column(score, scores)
            elif name not in columns and not self._has_numeric_setting(name):
                check_column(name, columns + [f"{e}.kl" for e in self.evaluations])

    def _check_glob_directions(self) -> None:
        """A row has one value for a glob, the worst, so it cannot be limited on both sides."""
        directions: dict[str, bool] = {}
        for criterion in map(parse_criterion, self.criteria):
            for name in criterion.columns:
                glob = name.rpartition(".")[0]
                match_count = sum(matches_glob(glob, evaluation) for evaluation in self.evaluations)
                is_upper_limit = criterion.is_upper_limit == (name == criterion.column)
                if (
                    match_count > 1
                    and directions.setdefault(name, is_upper_limit) != is_upper_limit
                ):
                    raise UserError(
                        f"{name} is the worst of {match_count} evaluations, so it cannot have both "
                        "an upper and a lower limit; name each evaluation for one of them"
                    )

    def _has_numeric_setting(self, key: str) -> bool:
        return any(is_number(flatten_settings(run.spec, {}).get(key)) for run in self.runs)

    def check_runnable(self) -> None:
        """Raise if a selected run is too large, or is screened against runs on other contexts."""
        first_of_group: dict[Screen, ScoutRun] = {}
        for run in self.runs:
            try:
                check_memory(run.spec)
            except UserError as error:
                raise UserError(f"{run.label}: {error}") from None
            first = first_of_group.setdefault(run.screen, run) if run.screen else run
            if _get_curve_contexts_key(first.spec) != _get_curve_contexts_key(run.spec):
                raise UserError(
                    f"{first.label} and {run.label} differ in task or evaluation.curve_contexts, "
                    "so screening would rank KLs on different contexts; put each in its own arm"
                )

    def find_report_errors(self) -> Iterator[str]:
        """Yield a message for each name in `[report]` that the scout lacks. None stops training."""
        runs = self.all_runs
        labels, arms = [run.label for run in runs], list(dict.fromkeys(run.arm for run in runs))
        globs_by_key = {
            key: getattr(self, key) for key in ("pool", "probe", "removal_runs", *INSPECTION_KEYS)
        }
        for key, globs in (globs_by_key | {"removal_by": dict(self.removal_by)}).items():
            for glob in globs:
                if not any(matches_glob(glob, run.label, run.arm) for run in runs):
                    yield (
                        f"[report] {key}: no run matches {glob!r}; {format_suggestion(glob, arms)}"
                    )
        for pair in self.compare:
            for name in (unknown := [name for name in pair if name not in arms + labels]):
                hint = format_suggestion(name, arms + labels)
                yield f"[report] compare: there is no arm or run {name!r}; {hint}"
            if not (unknown or set(pair) <= set(labels) or set(pair) <= set(arms)):
                yield f"[report] compare: {list(pair)} should be two arms or two runs"
        if self.baseline and self.baseline not in arms:
            hint = format_suggestion(self.baseline, arms)
            yield f"[report] baseline: there is no arm {self.baseline!r}; {hint}"
        for _, name in self.removal_by:
            if name not in self.evaluations:
                hint = format_suggestion(name, self.evaluations)
                yield f"[report] removal_by: there is no evaluation {name!r}; {hint}"
        ops = dict.fromkeys(op for run in runs for op in getattr(run.spec.task, "ops", ()))
        if self.removal and self.removal not in ops:
            yield (
                f"[report] removal: no task has {self.removal!r}; "
                f"{format_suggestion(self.removal, ops)}"
            )

    def resolve_evaluations(self, run: ScoutRun) -> list[ResolvedEvaluation]:
        """Return each of the scout's evaluations, applied to `run`."""
        spec, evaluations = run.spec, []
        for name, evaluation in self.evaluations.items():
            check_name(name)
            try:
                for hook_name, hook in evaluation.hooks.items():
                    if not hook and not any(
                        hook_name in other.spec.hooks for other in self.all_runs
                    ):
                        raise UserError(f"hooks.{hook_name} is false, but no run has that hook")
                evaluations.append(
                    evaluation.resolve_settings(spec.task, spec.evaluation.contexts, spec.steps)
                )
            except UserError as error:
                raise UserError(f"evaluation {name!r}, for {run.label}: {error}") from None
        return evaluations

    @property
    def all_runs(self) -> list[ScoutRun]:
        """Every run, selected or not, in the file's order."""
        indices = {label: index for index, label in enumerate(self.order)}
        return sorted(
            (*self.runs, *self.unselected_runs), key=lambda run: indices.get(run.label, -1)
        )

    def trust(self) -> None:
        """Let this process run the scout's own code, also for runs that are already stored."""
        for run in self.all_runs:
            trust_spec(run.spec)
        for evaluation in self.evaluations.values():
            for component in evaluation.components:
                component.trust()

    def only(self, *globs: str) -> Scout:
        """Return the scout with only the runs whose label or arm matches any of `globs`, if any."""
        for glob in globs:
            if not any(matches_glob(glob, run.label, run.arm) for run in self.runs):
                hint = format_suggestion(glob, (run.label for run in self.runs))
                raise UserError(f"no run of {self.name} matches {glob!r}; {hint}")
        runs = (r for r in self.runs if any(matches_glob(glob, r.label, r.arm) for glob in globs))
        return self._select_runs(runs) if globs else self

    def select_rounds(self, *numbers: int) -> Scout:
        """Return the scout with only the runs of the rounds `numbers`, if any."""
        available = sorted({run.round for run in self.runs})
        if missing := [number for number in numbers if number not in available]:
            listed = ", ".join(map(str, available))
            raise UserError(f"{self.name} has no round {missing[0]}; choose from {listed}")
        return (
            self._select_runs(run for run in self.runs if run.round in numbers) if numbers else self
        )

    def add_ancestors(self) -> Scout:
        """Return the scout with its runs' trunks and donors. An unlabelled one is named by id."""
        ids = {run.spec.id for run in self.runs}
        ancestors = {spec.id: spec for run in self.runs for spec in run.spec.iter_ancestors()}
        if not (missing := {id_: spec for id_, spec in ancestors.items() if id_ not in ids}):
            return self
        available = {run.spec.id: run for run in self.unselected_runs}
        added = [available.get(id_) or ScoutRun(f"donor-{id_}", s, 0) for id_, s in missing.items()]
        return self._select_runs([*sorted(added, key=lambda run: run.round), *self.runs])

    def _select_runs(self, runs: Iterable[ScoutRun]) -> Scout:
        selected = {run.label: run for run in runs}
        unselected = tuple(run for run in self.all_runs if run.label not in selected)
        order = self.order or tuple(run.label for run in self.runs)
        return replace(self, runs=tuple(selected.values()), unselected_runs=unselected, order=order)


def _get_curve_contexts_key(spec: RunSpec) -> tuple[object, int]:
    return spec.task.get_effective_settings(), spec.evaluation.curve_context_count


def matches_glob(glob: str, *names: str) -> bool:
    """Return whether `glob` matches any of `names`."""
    return any(glob == name or fnmatchcase(name, glob) for name in names)


def check_name(name: str) -> None:
    """Raise if `name` is too long, or has control characters."""
    if len(name) > MAX_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise UserError(
            f"the name {name[:MAX_NAME_LENGTH]!r} should be one line of up to {MAX_NAME_LENGTH} "
            "characters, with no control characters"
        )


def flatten_settings(
    spec: RunSpec, labels: dict[str, str], sheet_names: dict[str, str] | None = None
) -> Settings:
    """Return a run's settings with dotted keys, dopesheets by name, and runs by `labels`."""
    settings = spec.get_effective_settings()
    settings |= {"seed": spec.seed, "evaluation": spec.evaluation.model_dump()}
    for key in DOPESHEET_KEYS:
        if sheet := getattr(spec, key):
            settings[key] = (sheet_names or {}).get(key) or get_sheet_name(sheet)
    for key in ("body_seed", "embedding_seed", "data_seed"):
        settings[key] = None if settings[key] == spec.seed else settings[key]
    settings["donor"] = labels.get(settings["donor"], settings["donor"])
    if start := settings["start"]:
        start["run"] = labels.get(start["run"], start["run"])
    task = spec.task
    if isinstance(task, TaskSpec):
        del settings["task"]["own_ops"]
        if settings["task"].pop("prior") is not None:
            settings["task"]["prior"] = task.prior_weights
        settings["task"] |= {op.name: op.to_data() for op in task.own_ops}
    else:
        settings = {key: value for key, value in settings.items() if key not in COLOR_SETTINGS}
    table = settings["optimizer"]
    if isinstance(table, dict):  # so that it has one key in every run
        settings |= {f"optimizer.{k}": v for k, v in table.items() if k != "use"}
        settings["optimizer"] = table["use"]
    if isinstance(spec.model, Component):
        settings["logit_scale"] = None
    flat = flatten_table(settings)
    return {k: v for k, v in flat.items() if v is not None or k not in ("losses", "hooks", "init")}


def get_sheet_name(sheet: Dopesheet) -> str:
    """Return a bundled dopesheet's name, or for any other, its hash and its columns."""
    digest = compute_digest(sheet.model_dump(mode="json"))
    return _index_bundled_sheets().get(digest) or f"sheet {digest[:6]} ({', '.join(sheet.columns)})"


@cache
def _index_bundled_sheets() -> dict[str, str]:
    sheets = {name: load_dopesheet(name) for name in list_bundled_files("dopesheets")}
    return {compute_digest(sheet.model_dump(mode="json")): name for name, sheet in sheets.items()}
