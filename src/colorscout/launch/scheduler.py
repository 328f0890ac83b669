"""What is requested of each run of a scout, and whether the store has it. It needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from colorscout.config.base import resolve_step
from colorscout.config.evaluation import DRAWS, Draw, ResolvedEvaluation
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.errors import UserError
from colorscout.evaluation.runs import list_candidates
from colorscout.evaluation.screening import ScreeningCandidate, compute_stops
from colorscout.store.run import StoredRun
from colorscout.store.store import Store

# By a run's id, and the key of a condition that it is scored on; or None, for its training.
type RunErrors = dict[tuple[str, str | None], str]


class RunRequest(NamedTuple):
    """What to train, save and score of one run."""

    spec: RunSpec
    until: int  # the step to reach
    states: frozenset[int] = frozenset()  # steps whose state is saved, for branches
    scores: tuple[tuple[ResolvedEvaluation, Draw], ...] = ()
    # Steps whose state, or whose weights, another chosen run is waiting for.
    required_states: frozenset[int] = frozenset()
    required_weights: frozenset[int] = frozenset()

    def needs_steps(self, run: StoredRun) -> bool:
        """Return whether `run` has not reached `until`, or has reached the end without a result."""
        return run.needs_training and (self.until == self.spec.steps or run.step < self.until)

    def list_missing_scores(self, run: StoredRun) -> list[tuple[ResolvedEvaluation, Draw]]:
        """Return the requested scores that `run` lacks, at steps that it has reached."""
        is_done, reached = run.state == "done", run.step
        return [
            (evaluation, draw)
            for evaluation, draw in self.scores
            if (is_done if evaluation.step is None else run.has_spec and evaluation.step <= reached)
            and not run.read_cached_scores(evaluation, draw)
        ]

    def list_missing_weights(self, run: StoredRun) -> set[int]:
        """Return the steps that `run` has reached, whose weights are needed but were not saved."""
        spec, missing = self.spec, set()
        if run.state not in ("new", "failed"):
            missing = {step for step in self.snapshots if step <= run.step}
            missing -= set(run.list_saved_steps("weights"))
        for evaluation, _ in self.list_missing_scores(run):
            if not run.get_weights_path(evaluation.step).exists():
                missing.add(spec.steps if evaluation.step is None else evaluation.step)
        if run.state == "done" and not run.get_weights_path().exists():
            # A saved final state shows that the weights were not deleted on purpose.
            missing |= {spec.steps} & set(run.list_saved_steps("state"))
        reached = run.step if run.has_spec else -1
        return missing | {
            step
            for step in self.required_weights
            if step <= reached
            and not run.get_weights_path(None if step == spec.steps else step).exists()
        }

    def list_missing_states(self, run: StoredRun) -> set[int]:
        """Return the required states that the run has passed without keeping them."""
        if not self.required_states or run.state == "new":
            return set()
        passed_steps = {step for step in self.required_states if step <= run.step}
        return passed_steps - set(run.list_saved_steps("state"))

    def count_recomputed_steps(self, run: StoredRun) -> int:
        """Return the steps that must be trained again, to get the lacking weights and states."""
        targets = self.list_missing_weights(run) | self.list_missing_states(run)
        return count_steps_to(
            targets, run.list_saved_steps("state") if targets else (), self.spec.first_step
        )

    def list_trunk_weights(self, run: StoredRun) -> set[int]:
        """Return the steps before this branch's start whose weights it is evaluated at."""
        steps = {
            evaluation.step
            for evaluation, draw in self.scores
            if evaluation.step is not None
            and evaluation.step < self.spec.first_step
            and not (run.has_spec and run.read_cached_scores(evaluation, draw))
        }
        steps |= {step for step in self.required_weights if step < self.spec.first_step}
        return {step for step in steps if not run.get_weights_path(step).exists()}

    def list_custom_conditions(self) -> list[ResolvedEvaluation]:
        """Return the conditions that may fail for this run, through an edit, a hook or a task."""
        spec, evaluations = self.spec, {c.key: c for c, _ in self.scores}.values()
        return [
            evaluation
            for evaluation in evaluations
            if evaluation.changes_model
            or (evaluation.task != spec.task and (spec.components or evaluation.components))
        ]

    def find_refusal(self) -> str | None:
        """Return why the run cannot be trained as asked, according to the dry runs."""
        spec = self.spec
        if spec.binding and spec.binding.error:
            return spec.binding.error
        if spec.restart_reason and self.until < spec.steps:
            return f"it cannot be paused or screened at step {self.until:,}: {spec.restart_reason}"
        if spec.start and (reason := spec.start.run.restart_reason):
            return f"its trunk cannot be branched: {reason}"
        return None

    @property
    def snapshots(self) -> list[int]:
        spec = self.spec
        steps = [spec.first_step, *spec.evaluation.list_steps(spec.steps, spec.first_step)]
        return steps * spec.evaluation.snapshots

    def is_pending(self, run: StoredRun) -> bool:
        """Return whether `run` lacks any part of the request."""
        with suppress(UserError):  # its worker reports the corruption; other runs continue
            return bool(
                self.needs_steps(run)
                or self.list_missing_scores(run)
                or self.list_missing_weights(run)
                or self.list_missing_states(run)
            )
        return True


def build_requests(scout: Scout, store: Store, until: float | None = None) -> dict[str, RunRequest]:
    """Return a request by id for each selected run, up to where `until` and screening stop it."""
    screened = {candidate.run.id: candidate for candidate in list_screened_runs(scout, store)}
    stops = compute_stops(screened.values())
    states = defaultdict(set)
    needed = defaultdict[str, int](int)
    for scout_run in scout.all_runs:
        if start := scout_run.spec.start:
            states[start.run.id].add(start.at)
    for scout_run in scout.runs:
        if parent := scout_run.spec.parent:
            needed[parent[0].id] = max(needed[parent[0].id], parent[1])

    requests: dict[str, RunRequest] = {}
    for scout_run in scout.runs:
        spec, id_, run = scout_run.spec, scout_run.spec.id, store.resolve_run(scout_run.spec)
        scores = [(spec.default_evaluation, draw) for draw in DRAWS]
        scores += [(evaluation, "test") for evaluation in scout.resolve_evaluations(scout_run)]
        last = spec.steps
        if (stop := stops.get(run.id)) and (screened_run := screened[run.id]):
            last = max(stop.step, needed[id_])
            if screened_run.read_kl(screened_run.points.index(stop.step)) is None:
                scores.append((screened_run.resolve_evaluation(spec.task, stop.step), "validation"))
        last = last if until is None else min(last, resolve_step(until, spec.steps))
        duplicate = requests.get(id_)
        if duplicate:  # the same run, under another label and perhaps evaluation
            last, scores = max(last, duplicate.until), [*duplicate.scores, *scores]
            spec = spec if spec.evaluation.snapshots else duplicate.spec
        requests[id_] = RunRequest(spec, last, frozenset(states[id_]), tuple(scores))

    def can_start(spec: RunSpec) -> bool:
        if not (parent := spec.parent):
            return True
        is_due = requests[parent[0].id].until >= parent[1] and can_start(parent[0])
        return is_due or store.resolve_run(parent[0]).step >= parent[1]

    startable = {
        id_: request
        for id_, request in requests.items()
        if request.until > request.spec.first_step and can_start(request.spec)
    }
    dependents = [id_ for id_, request in startable.items() if request.spec.parent]
    for id_ in sorted(dependents, key=lambda id_: -len(list(requests[id_].spec.iter_ancestors()))):
        with suppress(UserError):  # its worker reports the corruption
            _add_requirements(startable[id_], startable, store)
    return startable


def count_steps_to(targets: Iterable[int], saved_states: Sequence[int], first_step: int) -> int:
    """Return the steps that reach each of `targets`, each from the nearest state before it."""
    position, step_count = first_step, 0
    for target in sorted(step for step in targets if step > first_step):
        position = max([position, *(step for step in saved_states if step <= target)])
        position, step_count = target, step_count + target - position
    return step_count


def _add_requirements(request: RunRequest, requests: dict[str, RunRequest], store: Store) -> None:
    """Add to the work of a branch's trunk, or of a donor, what `request` will read from it."""
    spec, run = request.spec, store.resolve_run(request.spec)
    recomputed = request.list_missing_weights(run) | request.list_missing_states(run)
    first_saved = min(run.list_saved_steps("state"), default=spec.steps + 1)
    is_starting = run.state == "new" or any(spec.first_step <= s < first_saved for s in recomputed)
    states, weights = set[int](), request.list_trunk_weights(run)
    while spec.donor and spec.donor_untrained:
        spec = spec.donor
    if not spec.parent or not (parent := requests.get(spec.parent[0].id)):
        return
    if is_starting:
        (states if spec.start else weights).add(spec.parent[1])
    requests[parent.spec.id] = parent._replace(
        required_states=parent.required_states | states,
        required_weights=parent.required_weights | weights,
    )


def list_screened_runs(scout: Scout, store: Store) -> list[ScreeningCandidate]:
    """Return the screened runs, except those of a group that is only partly selected."""
    incomplete_groups = {run.screen for run in scout.unselected_runs}
    if not any(run.screen for run in scout.runs):
        return []
    return [
        candidate
        for candidate in list_candidates(store.build_manifest(scout), store)
        if candidate.screen not in incomplete_groups
    ]
