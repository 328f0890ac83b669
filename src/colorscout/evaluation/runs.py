"""Runs as a scout labels them. A score that the store lacks is computed and saved."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from colorscout.config.evaluation import (
    Draw,
    EvaluationOverrides,
    EvaluationSpec,
    ResolvedEvaluation,
)
from colorscout.config.scout import Scout, flatten_settings, matches_glob
from colorscout.config.scout_loader import load_scout
from colorscout.errors import UserError, format_suggestion
from colorscout.evaluation.screening import ScreeningCandidate, compute_stops
from colorscout.files import list_bundled_files
from colorscout.scoring.types import ContextScores, EvaluationResult, Scores, Tables
from colorscout.store.manifest import PYTHON, Entry, Manifest
from colorscout.store.run import StoredRun
from colorscout.store.store import ScoutLike, Store
lazy from colorscout.evaluation import evaluate, inspection

EMPTY_MANIFEST = Manifest(name="", source=PYTHON, runs={})  # for a run that is named by its id


@dataclass(frozen=True)
class LabelledRun:
    """A stored run, with its manifest entry, and the evaluation and the draw to score it on."""

    label: str
    entry: Entry
    stored: StoredRun
    manifest: Manifest = field(default=EMPTY_MANIFEST, compare=False)  # its scout's
    overrides: EvaluationOverrides = field(default_factory=EvaluationOverrides)
    draw: Draw = "test"
    stopped_at: int | None = None  # by screening

    @cached_property
    def state(self) -> str:
        state = self.stored.state
        is_stopped = (
            state == "partial" and self.stopped_at is not None and not self.stored.has_error
        )
        return "stopped" if is_stopped else state

    @property
    def has_failed(self) -> bool:
        """Whether it diverged, or stopped with an error before its last step."""
        return self.state == "failed" or (self.state != "done" and self.stored.has_error)

    @property
    def missing_reason(self) -> str:
        """Why it has no final scores."""
        if self.state == "failed":
            return f"failed: it {self.stored.read_result()['error']}"
        if self.has_failed:
            return "stopped with an error"
        if self.state == "stopped":
            return f"was stopped by screening at step {self.stopped_at:,}"
        return (
            "is not finished"
            if self.stored.has_spec or (self.entry.asked and self.is_sent)
            else "is not run"
        )

    @property
    def is_sent(self) -> bool:
        return Store(self.stored.directory.parents[1]).get_job_record_path(self.stored.id).exists()

    @cached_property
    def evaluation(self) -> ResolvedEvaluation:
        """What it is scored on: its scout's settings, with `overrides` applied."""
        spec = self.stored.read_spec()
        contexts = self.entry.settings.get("evaluation.contexts", spec.evaluation.contexts)
        # A store has the tables of a user's ops, but never the code of a user's task.
        task = spec.task if self.entry.is_color_task else self.stored.get_runnable_spec().task
        return self.overrides.resolve_settings(task, contexts, spec.steps)

    def select_evaluation(
        self, on: str | EvaluationOverrides | None = None, draw: Draw = "test"
    ) -> LabelledRun:
        """Return a copy that is scored on `draw`, under `on`: an evaluation, or its name."""
        evaluations = self.manifest.evaluations
        if isinstance(on, str) and on not in evaluations:
            hint = format_suggestion(on, evaluations)
            raise UserError(f"the scout of {self.label} has no evaluation {on!r}; {hint}")
        evaluation = evaluations[on] if isinstance(on, str) else on or EvaluationOverrides()
        return replace(self, overrides=evaluation, draw=draw)

    def get_scores(self) -> Scores:
        """Return the scores, from the store if it has them. They are read once."""
        return self._scores

    @cached_property
    def _scores(self) -> Scores:
        return self._read_cached(self.stored.read_cached_scores) or self.run_evaluation().scores

    def get_analysis(self) -> Tables | None:
        """Return the analysis, or None if the run was stored with neither it nor its weights."""
        tables = self._read_cached(self.stored.read_cached_analysis)
        if tables is None and self.has_weights:
            return self.run_evaluation().tables
        return tables

    def get_context_scores(self) -> ContextScores:
        """Return each context's scores, from the store if it has them."""
        scores = self._read_cached(self.stored.read_cached_context_scores)
        if not scores and not self.has_weights:
            raise UserError(
                f"run {self.stored.id} cannot be compared by context: it has neither weights nor "
                "replies-*.npz"
            )
        return scores or self.run_evaluation().context_scores

    def get_inspection(self, kind: str, *arguments: str) -> dict[str, Any]:
        """Return the result of `inspect_run`, from the store if it has it."""
        name = "-".join([kind, *arguments])
        if not (document := self._read_cached(partial(self.stored.read_cached_document, name))):
            document = inspection.inspect_run(
                self.stored, self.evaluation, self.draw, kind, *arguments
            )
            with suppress(OSError):
                self.stored.write_cached_document(name, self.evaluation, self.draw, document)
        return document

    def matches_any(self, globs: Iterable[str]) -> bool:
        """Return whether any of `globs` matches the run's label or its arm."""
        return any(matches_glob(glob, self.label, self.entry.arm) for glob in globs)

    def get_removal(self) -> dict[str, Any] | None:
        """Return the result of `removal`, or None if the scout does not ask for this run's."""
        op, run = self.manifest.removal, self
        has_op = (
            op in getattr(self.evaluation.task, "ops", ()) and not self.evaluation.changes_model
        )
        if not (op and has_op and self.matches_any(self.manifest.removal_runs)):
            return None
        if names := [name for glob, name in self.manifest.removal_by if self.matches_any([glob])]:
            overrides = self.select_evaluation(names[0]).overrides
            changes = {"edit": overrides.edit, "hooks": overrides.hooks}
            run = self.select_evaluation(self.overrides.model_copy(update=changes), self.draw)
        return run.get_inspection("removal", op)

    def find_baseline(self) -> LabelledRun | None:
        """Return the finished run of the scout's `baseline` arm that has this run's seed."""
        label = f"{self.manifest.baseline}-s{self.entry.seed}"
        if not (self.manifest.baseline and (entry := self.manifest.runs.get(label))):
            return None
        stored = StoredRun(self.stored.directory.with_name(entry.id))
        baseline = replace(self, label=label, entry=entry, stored=stored)
        return baseline if baseline.state == "done" else None

    def run_evaluation(self) -> EvaluationResult:
        """Score the run's weights, save the result if the store is writable, and return it."""
        result = evaluate.evaluate_run(self.stored, self.evaluation, self.draw)
        with suppress(OSError):  # a read-only store can still be evaluated
            evaluate.save_evaluation(self.stored, self.evaluation, self.draw, result)
        return result

    @property
    def has_weights(self) -> bool:
        return self.stored.get_weights_path(self.evaluation.step).exists()

    def _read_cached[Value](self, read: Callable[[ResolvedEvaluation, Draw], Value]) -> Value:
        if not self.stored.has_spec or self.evaluation.step is None:
            self.stored.require_done()
        return read(self.evaluation, self.draw)


def list_runs(manifest: Manifest, store: Store) -> list[LabelledRun]:
    """Return every run of `manifest`, in its order."""
    stopped = {
        id_: stop.step
        for id_, stop in compute_stops(list_candidates(manifest, store)).items()
        if stop.is_final
    }
    return [
        LabelledRun(label, e, store.get_run(e.id), manifest, stopped_at=stopped.get(e.id))
        for label, e in manifest.runs.items()
    ]


def list_candidates(manifest: Manifest, store: Store) -> list[ScreeningCandidate]:
    """Return the screened runs of `manifest`."""
    return [
        ScreeningCandidate(
            store.get_run(e.id),
            e.screen,
            e.screen.resolve_steps(e.settings.get("start.at", 0), e.steps),
            _get_curve_context_count(e),
        )
        for e in manifest.runs.values()
        if e.screen
    ]


def select_runs(
    scout: ScoutLike, store: Store, on: str | None = None, draw: Draw = "test"
) -> tuple[Manifest, list[LabelledRun]]:
    """Return a scout's manifest and its selected runs, under the evaluation `on`.

    Naming both a scout's file and an evaluation allows running the code that it needs.
    """
    is_file = not isinstance(scout, Scout) and str(scout) not in list_bundled_files("experiments")
    if is_file and Path(str(scout)).expanduser().is_file():
        scout = load_scout(str(scout))
    if isinstance(scout, Scout) and on:
        scout = store.bind_scout(scout)
        scout.trust()
    manifest = store.resolve_manifest(scout)
    if on and on not in manifest.evaluations:
        hint = format_suggestion(on, manifest.evaluations)
        raise UserError(f"{manifest.name} has no evaluation {on!r}; {hint}")
    selected_labels = (
        {run.label for run in scout.runs} if isinstance(scout, Scout) else manifest.runs
    )
    return manifest, [
        r.select_evaluation(on, draw)
        for r in list_runs(manifest, store)
        if r.label in selected_labels
    ]


def find_run(reference: str, store: Store, on: str | None = None) -> LabelledRun:
    """Return the run that `reference` names, from the first scout that has the evaluation `on`."""
    location = store.locate_run(reference)
    if isinstance(location, StoredRun):
        spec = location.read_spec()
        entry_fields: Any = {"arm": location.id, "round": 0, "seed": spec.seed, "steps": spec.steps}
        return LabelledRun(
            location.id,
            Entry(id=location.id, settings=flatten_settings(spec, {}), **entry_fields),
            location,
        )
    run_id = location[0].runs[location[1]].id
    holders = [
        (m, n) for m, n in store.iter_scopes(reference) if n in m.runs and m.runs[n].id == run_id
    ]
    manifest, label = _select_manifest(holders, on, reference, store)
    return LabelledRun(label, manifest.runs[label], store.get_run(run_id), manifest)


def find_arm(reference: str, store: Store, on: str | None = None) -> list[LabelledRun]:
    """Return the runs of `arm` or `scout/arm`; none if `reference` is a label or names no arm."""
    scopes = list(store.iter_scopes(reference))
    if any(name in manifest.runs for manifest, name in scopes):
        return []
    arms = [(m, n, [e for e in m.runs.values() if e.arm == n]) for m, n in scopes]
    arms = [
        arm for arm in arms if any(e.asked or store.get_run(e.id).has_spec for e in arm[2])
    ] or arms
    matches = [(manifest, name) for manifest, name, entries in arms if entries]
    if len({frozenset((e.seed, e.id) for e in entries) for *_, entries in arms if entries}) > 1:
        raise UserError(
            f"{reference!r} names several arms; choose from {store.format_qualified_names(matches)}"
        )
    if not matches:
        return []
    manifest, name = _select_manifest(matches, on, reference, store)
    return [run for run in list_runs(manifest, store) if run.entry.arm == name]


def _select_manifest(
    matches: list[tuple[Manifest, str]], on: str | None, reference: str, store: Store
) -> tuple[Manifest, str]:
    with_evaluation = [(m, name) for m, name in matches if on in m.evaluations]
    if any(
        m.evaluations[str(on)] != with_evaluation[0][0].evaluations[str(on)]
        for m, _ in with_evaluation
    ):
        names = store.format_qualified_names(with_evaluation)
        raise UserError(f"{reference!r} is in scouts whose {on!r} differ; choose from {names}")
    return (with_evaluation or matches)[0]


def _get_curve_context_count(entry: Entry) -> int:
    sizes = {key: entry.settings[f"evaluation.{key}"] for key in ("contexts", "curve_contexts")}
    return EvaluationSpec(**sizes).curve_context_count
