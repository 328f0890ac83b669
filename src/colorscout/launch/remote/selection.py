"""Choosing which runs of a scout go to Modal now, and what each job carries."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from filelock import Timeout

from colorscout.components.bundle import Bundle
from colorscout.components.inputs import InputScope
from colorscout.config.run import RunSpec
from colorscout.config.scout import Scout
from colorscout.errors import UserError
from colorscout.launch.preparation import find_errors
from colorscout.launch.remote.job_records import RETRACE_INFIX
from colorscout.launch.remote.job_status import IN_FLIGHT, Job
from colorscout.launch.remote.retraces import RetracePlanner
from colorscout.launch.scheduler import RunRequest, build_requests
from colorscout.store.run import StoredRun
from colorscout.store.store import Store
lazy from colorscout.launch.evaluation_checks import EvaluationCheck


class OutgoingJob(NamedTuple):
    label: str
    id: str
    steps: int  # that it will train
    request: RunRequest
    bundle: Bundle | None
    record_changes: dict[str, Any]  # only for a retrace


def select_jobs(
    scout: Scout, store: Store, jobs: dict[str, Job], planner: RetracePlanner, until: float | None
) -> tuple[list[OutgoingJob], list[Job]]:
    """Return the jobs to send; and the other runs of `jobs`, as they should be shown."""
    for run in scout.runs:
        if run.screen and run.spec.binding and run.spec.binding.error:
            store.resolve_run(run.spec).set_error(True)  # so that its group continues without it
    requests = {
        store.resolve_run(request.spec).id: request
        for request in build_requests(scout, store, until).values()
    }
    skipped = {
        id_: skipped_job
        for id_, job in jobs.items()
        if (skipped_job := _find_skip_reason(job, requests.get(id_), jobs, store))
    }
    due = {id_: request for id_, request in requests.items() if id_ not in skipped}
    errors, checks = find_errors(list(due.values()))
    for (_, condition_key), message in errors.items():
        if condition_key:
            raise UserError(f"nothing was sent, as an evaluation fails: {message}")

    outgoing = []
    for id_, request in due.items():
        job, spec = jobs[id_], request.spec
        if message := errors.get((spec.id, None), ""):
            skipped[id_] = replace(job, state="failed", cause=message)
        elif not planner.require_files(request):
            cause = "submit it again once the state that its trunk did not save is recomputed"
            skipped[id_] = replace(job, state="unsent", cause=cause)
        else:
            reached = spec.first_step if spec.restart_reason else max(job.step, spec.first_step)
            # What the run has passed without saving is left to a retrace job.
            ahead = frozenset(step for step in request.required_weights if step > reached)
            request = request._replace(required_states=frozenset(), required_weights=ahead)
            run_checks = [r for (run_id, _), r in checks.items() if run_id == spec.id]
            bundle = pack_files(job.label, spec, run_checks)
            outgoing.append(
                OutgoingJob(job.label, id_, max(0, request.until - reached), request, bundle, {})
            )
    for retrace in planner.list_planned():
        label, request = f"{jobs[retrace.trunk_id].label} (retrace)", retrace.request
        changes = {"id": retrace.id, "label": label, "steps": request.until}
        changes |= {"retraces": retrace.trunk_id, "files": retrace.files}
        bundle = pack_files(label, request.spec)
        outgoing.append(OutgoingJob(label, retrace.id, retrace.steps, request, bundle, changes))
    # A retrace is worth showing only while it is in flight.
    shown = [j for j in skipped.values() if RETRACE_INFIX not in j.id or j.state in IN_FLIGHT]
    return outgoing, shown


def pack_files(label: str, spec: RunSpec, checks: Iterable[EvaluationCheck] = ()) -> Bundle | None:
    """Return the files that a run, its ancestors and its evaluations read, if they have code."""
    parts = [(check.scope, check.inputs) for check in checks]
    for run in (spec, *spec.iter_ancestors()):
        if run.binding:
            parts.append((InputScope(run.components), run.binding.inputs or {}))
    if not any(scope.components for scope, _ in parts):
        return None
    bundle = Bundle()
    try:
        for scope, inputs in parts:
            bundle.add_inputs(scope, inputs)
    except UserError as error:
        raise UserError(f"nothing was sent, as {label} cannot run on Modal: {error}") from None
    return bundle


def _find_skip_reason(
    job: Job, request: RunRequest | None, jobs: dict[str, Job], store: Store
) -> Job | None:
    """Return the job with the reason not to send it, or None if it should be sent."""
    run = store.get_run(job.id)
    if job.finished or job.state in IN_FLIGHT or not request:
        return job
    if _is_training_here(run):
        return Job(job.label, job.id, job.steps, "running", "on this machine")
    if not request.is_pending(run) or (
        job.state == "paused" and job.step >= request.until > run.step
    ):
        return job
    if not (parent := request.spec.parent):
        return None
    role, other = "trunk" if request.spec.start else "donor", jobs[store.resolve_run(parent[0]).id]
    if other.state != "done" and (
        other.state not in ("paused", "failed") or other.step < parent[1]
    ):
        return replace(
            job, state="unsent", cause=f"submit it again once its {role}, {other.label}, is done"
        )
    if not other.call:
        return replace(
            job,
            state="unsent",
            cause=f"its {role}, {other.label}, was trained here, so run it here",
        )
    return None


def _is_training_here(run: StoredRun) -> bool:
    if not run.directory.exists():
        return False
    try:
        with run.create_lock().acquire(blocking=False):
            return False
    except Timeout:
        return True
