"""Submitting work to Modal: a scout's missing runs, or the LR finder."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from colorscout.config.lr_finder import FinderSpec
from colorscout.errors import UserError
from colorscout.formatting import format_cost
from colorscout.launch.gpus import MAX_TIMEOUT, Placement
from colorscout.launch.lr_finder import (
    DEFAULTS,
    LrSearchResult,
    prepare_first_run,
    save_search_result,
)
from colorscout.launch.plans import DEFAULT_PLACEMENT, ModalEstimate, Throughput, schedule_jobs
from colorscout.launch.preparation import list_dry_run_notices, prepare_scout
from colorscout.launch.remote.job_records import JobRecords
from colorscout.launch.remote.job_status import Job, StatusSnapshot
from colorscout.launch.remote.monitor import list_job_keys
from colorscout.launch.remote.retraces import RetracePlanner
from colorscout.launch.remote.selection import pack_files, select_jobs
from colorscout.launch.scheduler import RunRequest, list_screened_runs
from colorscout.plain_data import to_plain_data
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store
lazy from colorscout.launch.remote import service
lazy from colorscout.launch.remote.job import JobSpec

TIMEOUT_FACTOR, TIMEOUT_MARGIN = 2, 600  # times the longest estimate, plus seconds
TIMEOUTS_PER_JOB = 2  # its budget, over all its starts


class SubmissionRow(ModalEstimate):
    label: str
    id: str
    steps_left: int


@dataclass(frozen=True)
class SubmissionPlan:
    """The jobs that are about to be sent, with their estimated time and cost."""

    rows: list[SubmissionRow]
    placement: Placement
    skipped: list[Job]  # finished, in flight, stopped, refused, or waiting for another run
    notices: list[str] = field(default_factory=list)  # of the dry runs

    @property
    def seconds(self) -> float:
        return sum(row["modal_seconds"] for row in self.rows)

    @property
    def wall_seconds(self) -> float:
        return schedule_jobs((row["modal_seconds"] for row in self.rows), self.placement.jobs)

    @property
    def dollars(self) -> float:
        return self.seconds * self.placement.price

    @property
    def timeout(self) -> int:
        """One timeout for all jobs, since Modal caps concurrency only among jobs that share it."""
        longest = max((row["modal_seconds"] for row in self.rows), default=0)
        fitted = min(round(TIMEOUT_FACTOR * longest) + TIMEOUT_MARGIN, MAX_TIMEOUT)
        return self.placement.timeout or fitted

    def check_cost(self, max_dollars: float | None) -> None:
        """Raise if the estimated cost exceeds `max_dollars`."""
        if max_dollars is not None and self.rows and not self.dollars <= max_dollars:
            raise UserError(
                f"this would cost about {format_cost(self.dollars)}, past the limit of "
                f"${max_dollars:g}; nothing was sent"
            )

    def create_job_spec(self, request: RunRequest, store: Store) -> JobSpec:
        """Return the spec of the job that carries out `request`."""
        directories = {
            spec.id: store.resolve_run(spec).id
            for spec in (request.spec, *request.spec.iter_ancestors())
        }
        return JobSpec(request, directories, self.placement, TIMEOUTS_PER_JOB * self.timeout)


def submit(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    placement: Placement = DEFAULT_PLACEMENT,
    *,
    until: float | None = None,
    max_dollars: float | None = None,
    review: Callable[[SubmissionPlan], None] = lambda plan: None,
) -> SubmissionPlan:
    """Send one detached job for each run that is neither finished nor in flight, and can start.

    `until` is as in `run`. Nothing is sent if the estimate exceeds `max_dollars`. `review` gets the
    plan before anything is sent or recorded, and can raise to stop it.
    """
    stored = Store(store)
    scout, records = prepare_scout(scout, stored), JobRecords(stored)
    items = {stored.resolve_run(item.spec).id: item for item in scout.runs}
    with records.create_lock():
        snapshot = StatusSnapshot(
            [*list_job_keys(scout, stored), *records.list_retraces(items)], stored
        )
        screened = {candidate.run.id for candidate in list_screened_runs(scout, stored)}
        jobs = {
            job.id: job for job in snapshot.download_jobs(screened)
        }  # screening reads the store
        for job in jobs.values():
            if job.state == "unknown":
                raise UserError(f"nothing was sent, as {job.label} may be in flight: {job.cause}")
            if job.id in screened and not job.finished and job.state in ("failed", "paused"):
                stored.get_run(job.id).set_error(job.state == "failed")
        planner = RetracePlanner(snapshot, jobs, stored)
        outgoing, skipped = select_jobs(scout, stored, jobs, planner, to_plain_data(until))
        throughput = Throughput(stored)
        rows: list[SubmissionRow] = [
            {
                "label": job.label,
                "id": job.id,
                "steps_left": job.steps,
                **throughput.estimate_modal(job.request.spec, job.steps, placement),
            }
            for job in outgoing
        ]
        plan = SubmissionPlan(
            rows, placement, skipped, [e.message for e in list_dry_run_notices(scout)]
        )
        plan.check_cost(max_dollars)
        review(plan)
        manifest = stored.record_scout(scout)
        planner.delete_dead_records()
        if not rows:
            return plan
        with (
            service.connect_client(),
            service.start_app(placement, plan.timeout, True) as (app, spawn),
        ):
            account = service.get_account()
            for outgoing_job in outgoing:
                item = items[stored.resolve_run(outgoing_job.request.spec).id]
                with _defer_sigint():
                    record = records.create_record(
                        manifest.key, item, app, account, **outgoing_job.record_changes
                    )
                    job_spec = plan.create_job_spec(outgoing_job.request, stored)._replace(
                        ticket=record["ticket"],
                        bundle=outgoing_job.bundle,
                        finished_retraces=planner.list_finished(outgoing_job.request.spec),
                        retrace_id=outgoing_job.id if outgoing_job.record_changes else None,
                    )
                    records.write_record(record | {"call": spawn({"job_spec": job_spec}).object_id})
    return plan


def lr_find_on_modal(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    finder: FinderSpec = DEFAULTS,
    placement: Placement = DEFAULT_PLACEMENT,
    *,
    max_dollars: float | None = None,
    review: Callable[[SubmissionPlan], None] = lambda plan: None,
) -> LrSearchResult:
    """Run `lr_find` as one job, and wait for its result. The job ends if this process does."""
    stored = Store(store)
    scout = prepare_first_run(scout, stored)
    run = scout.runs[0]
    steps = finder.estimate_total_steps(run.spec.trained_step_count)
    estimates = Throughput(stored).estimate_modal(run.spec, steps, placement)
    plan = SubmissionPlan(
        [{"label": run.label, "id": run.spec.id, "steps_left": steps, **estimates}], placement, []
    )
    bundle = pack_files(run.label, run.spec)
    job_spec = plan.create_job_spec(RunRequest(run.spec, steps), stored)._replace(
        finder=finder, bundle=bundle
    )
    with service.connect_client():
        plan.check_cost(max_dollars)
        review(plan)
        with service.start_app(placement, plan.timeout, False) as (_, spawn):
            result = spawn({"job_spec": job_spec}).get()
    if "error" in result:
        raise UserError(f"the LR finder's job failed: {result['error']}")
    return save_search_result(scout, store, finder, result["outcome"])


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Delay Ctrl-C until the block ends, so that no job is sent without being recorded."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = []
    previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if interrupts:
        raise KeyboardInterrupt
