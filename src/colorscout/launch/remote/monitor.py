"""Monitoring submitted jobs from any process: their state, their logs and their results.

Each function takes a scout or a run as `target`, or None for every job that the store has sent.
`only` selects runs by globs of their labels or arms.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath

from colorscout.config.scout import Scout, matches_glob
from colorscout.errors import UserError, format_suggestion
from colorscout.launch.remote import volume
from colorscout.launch.remote.job_records import JobKey, JobRecords
from colorscout.launch.remote.job_status import (
    IN_FLIGHT,
    MAX_CONCURRENT_REQUESTS,
    Job,
    StatusSnapshot,
)
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store
lazy from colorscout.launch.remote import service

type Target = ScoutLike | None


def status(
    target: Target = None, store: str | Path = DEFAULT_STORE, only: Sequence[str] = ()
) -> list[Job]:
    """Return the state of each job."""
    return _query_jobs(target, Store(store), only).jobs


def fetch(
    target: Target = None, store: str | Path = DEFAULT_STORE, only: Sequence[str] = ()
) -> list[Job]:
    """Copy finished and paused runs into the store, and return the state of each job.

    A failed download gives the reason as its `cause`. The Volume keeps every run, so it can be
    retried.
    """
    return _query_jobs(target, Store(store), only).download_jobs()


def cancel(
    target: Target = None, store: str | Path = DEFAULT_STORE, only: Sequence[str] = ()
) -> list[Job]:
    """Stop the jobs that are in flight, and return them. Their checkpoints stay on the Volume.

    A job that could not be stopped keeps its state, with the reason as its `cause`.
    """
    records, stopped = JobRecords(Store(store)), []
    with service.connect_client(), records.create_lock():
        for job in {job.id: job for job in status(target, store, only)}.values():
            record = records.read_record(job.id)
            call = job.call or (record["call"] if record else None)
            hint = f"; `modal app stop {record['app']}` stops its batch" if record else ""
            try:
                if job.fetched and not job.call:  # it was trained locally, but may also have a job
                    in_flight = bool(call) and service.poll_call(str(call)).state == "pending"
                else:
                    in_flight = job.state in IN_FLIGHT and bool(call or record)
                if not in_flight:
                    continue
                if call:
                    service.cancel_call(call)
            except service.SERVICE_ERRORS as error:
                cause: str | None = (
                    f"it was not cancelled, as {service.describe_error(error)}{hint}"
                )
                stopped.append(
                    replace(job, state="unknown" if job.finished else job.state, cause=cause)
                )
                continue
            cause = None if call else f"it has no call to stop{hint}"
            if record:
                records.write_record(record | {"cancelled": True})
            stopped.append(replace(job, state="cancelled", cause=cause))
    return stopped


def logs(
    target: Target = None, store: str | Path = DEFAULT_STORE, only: Sequence[str] = ()
) -> dict[str, str]:
    """Return each job's log by its label, from the Volume.

    An unfinished job also has the end of its container's output, which Modal keeps for a day or
    more.
    """

    def read_log(job: Job) -> str:
        paths = sorted(p for p in files.list_paths(job.id) if PurePosixPath(p).name == volume.LOG)
        text = b"".join(map(files.read_file, paths)).decode(errors="replace")
        if job.call and not job.finished and (output := service.fetch_recent_output(job.call)):
            text += f"The end of the container's output:\n{output}"
        return text

    jobs = status(target, store, only)
    with service.connect_client(), ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        files = service.VolumeFiles()
        files.refresh_listing(job.id for job in jobs)
        return dict(zip((job.label for job in jobs), pool.map(read_log, jobs), strict=True))


def list_job_keys(scout: Scout, store: Store) -> list[JobKey]:
    """Return the key of each selected run of `scout`."""
    return [
        {"label": r.label, "arm": r.arm, "id": store.resolve_run(r.spec).id, "steps": r.spec.steps}
        for r in store.bind_scout(scout).runs
    ]


def _query_jobs(target: Target, store: Store, only: Sequence[str]) -> StatusSnapshot:
    runs: list[JobKey]
    if target is None:
        runs = [
            record | {"label": f"{record['scout']}/{record['label']}"}
            for record in JobRecords(store).list_records()
        ]
        runs.sort(key=lambda run: run["label"])
    else:
        runs = (
            list_job_keys(target, store)
            if isinstance(target, Scout)
            else _find_job_keys(target, store)
        )
        lineage = (
            list_job_keys(target.add_ancestors(), store) if isinstance(target, Scout) else runs
        )
        runs += JobRecords(store).list_retraces({run["id"] for run in lineage})
    for glob in only:
        if not any(matches_glob(glob, run["label"], run["arm"]) for run in runs):
            raise UserError(
                f"no run matches {glob!r}; {format_suggestion(glob, (r['label'] for r in runs))}"
            )
    selected = [
        r for r in runs if not only or any(matches_glob(g, r["label"], r["arm"]) for g in only)
    ]
    return StatusSnapshot(selected, store)


def _find_job_keys(target: str | Path, store: Store) -> list[JobKey]:
    records = {record["id"]: record for record in JobRecords(store).list_records()}
    try:
        manifest = store.resolve_manifest(target)
    except UserError as no_scout:
        try:
            run_id = store.find(str(target)).id
        except UserError as no_run:
            raise UserError(f"{no_scout}\n{no_run}") from None
        return [records[run_id]] if run_id in records else []
    is_recorded = manifest in store.list_manifests()  # otherwise all its runs count as requested
    runs: list[JobKey] = [
        {"label": label, "arm": entry.arm, "id": entry.id, "steps": entry.steps}
        for label, entry in manifest.runs.items()
        if entry.id in records or store.get_run(entry.id).has_spec or (entry.asked and is_recorded)
    ]
    # An edit to the scout drops runs from its manifest, but their jobs continue, and cost money.
    ids = {run["id"] for run in runs}
    dropped = (
        record
        for record in records.values()
        if record["scout"] == manifest.key and record.get("retraces", record["id"]) not in ids
    )
    return runs + [
        record | {"label": f"{record['label']} (dropped, {record['id'][:6]})"} for record in dropped
    ]
