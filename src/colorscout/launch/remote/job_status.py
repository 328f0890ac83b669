"""The status of each run on Modal, from its job record, its files on the Volume and its call."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

from colorscout.launch.remote import volume
from colorscout.launch.remote.job_records import RETRACE_INFIX, JobKey, JobRecord, JobRecords
from colorscout.store.store import Store
lazy from colorscout.launch.remote import service

type JobState = Literal[
    "unsent", "unconfirmed", "queued", "running", "paused", "done", "failed", "cancelled", "unknown"
]

IN_FLIGHT = ("queued", "running", "unconfirmed", "unknown")  # or it may be
MAX_CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class Job:
    label: str
    id: str
    steps: int
    state: JobState = "unsent"
    cause: str | None = None
    step: int = 0
    eem: float | None = None  # on the test draw once done; until then, from the curve
    kl: float | None = None
    gpu: str | None = None
    call: str | None = None
    finished: bool = False  # it has a result, good or diverged, and will not be sent again
    fetched: bool = False  # that result is in the local store


class StatusSnapshot:
    """The status of some runs at one time. Modal is queried only if some have no local result."""

    def __init__(self, runs: Sequence[JobKey], store: Store) -> None:
        self.store, self.records = store, JobRecords(store)
        self.jobs = [
            self._read_local_status(Job(run["label"], run["id"], run["steps"])) for run in runs
        ]
        if all(job.fetched for job in self.jobs):
            return
        sent = {job.id: self.records.read_record(job.id) for job in self.jobs if not job.fetched}
        with service.connect_client(), ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            self.files = service.VolumeFiles()
            try:
                account = service.get_account() if any(sent.values()) else {}
                for record in sent.values():
                    self.records.check_account(record, account)
                # Calls before the listing, so that whatever a call that has ended wrote is in it.
                calls = [
                    job_record["call"]
                    for job_record in sent.values()
                    if job_record and job_record["call"] and not job_record["cancelled"]
                ]
                self._polls = dict(zip(calls, pool.map(_try_poll, calls), strict=True))
                self.files.refresh_listing(job.id for job in self.jobs)
            except service.SERVICE_ERRORS as error:
                self.jobs = [job if job.fetched else _mark_unknown(job, error) for job in self.jobs]
                return
            self.jobs = list(
                pool.map(lambda job: self._try_remote_status(job, sent.get(job.id)), self.jobs)
            )

    def download_job(self, job: Job) -> Job:
        """Copy a finished or paused run into the store, or give the reason as the job's `cause`."""
        if RETRACE_INFIX in job.id:  # its files are for other jobs
            return replace(job, fetched=job.finished)
        run = self.store.get_run(job.id)
        if job.fetched or not (job.finished or (job.state == "paused" and run.step <= job.step)):
            return job
        try:
            with run.create_lock().acquire(blocking=False):
                if run.needs_training:
                    attempts = volume.sort_by_progress(volume.list_attempts(self.files, job.id))
                    if not attempts or attempts[0]["finished"] != job.finished:
                        raise volume.ChecksumError("its manifest on the Volume could not be read")
                    volume.restore_attempt(self.files, attempts[0], run.directory)
                    if job.finished:
                        run.checkpoint_path.unlink(missing_ok=True)
        except (volume.ChecksumError, OSError, *service.SERVICE_ERRORS) as error:
            return replace(job, cause=f"could not be fetched: {error}")
        return replace(job, fetched=job.finished)

    def download_jobs(self, ids: set[str] | None = None) -> list[Job]:
        """Download the jobs with these `ids`, or all, and return every job's new status."""
        distinct = {job.id: job for job in self.jobs if ids is None or job.id in ids}
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            after = dict(zip(distinct, pool.map(self.download_job, distinct.values()), strict=True))
        return [replace(after.get(job.id, job), label=job.label) for job in self.jobs]

    def list_files(self, run_id: str) -> set[str]:
        """Return the names of the files that a job would restore for a run, from the Volume."""
        with service.connect_client():
            manifests = volume.sort_by_progress(volume.list_attempts(self.files, run_id))
        return set(manifests[0]["files"]) if manifests else set()

    def _read_local_status(self, job: Job) -> Job:
        if (run := self.store.get_run(job.id)).needs_training:
            return job
        result = run.read_result()
        scores = run.read_scores() if result["state"] == "done" else None
        last = result["sittings"][-1]
        return replace(
            job,
            state=result["state"],
            cause=result.get("error"),
            step=result.get("step", job.steps),
            eem=scores["eem"] if scores else None,
            kl=scores["kl"] if scores else None,
            gpu=last["processor"],
            call=last.get("modal_call"),
            finished=True,
            fetched=True,
        )

    def _try_remote_status(self, job: Job, record: JobRecord | None) -> Job:
        try:
            return job if job.fetched else self._read_remote_status(job, record)
        except service.SERVICE_ERRORS as error:
            return _mark_unknown(job, error)

    def _read_remote_status(self, job: Job, record: JobRecord | None) -> Job:
        job, attempt = self._read_volume_status(job, record)
        if job.finished or not (record or attempt):
            return job
        if attempt.get("paused"):
            return replace(job, state="paused")
        if record and record["cancelled"]:
            return replace(job, state="cancelled")
        if job.call is None:
            cause = (
                "Modal never confirmed this job; if it does not start, cancel it and submit again"
            )
            return replace(job, state="unconfirmed", cause=cause)
        # A call that is known only from the Volume may have finished since the listing. It then
        # shows as failed for this once, and a job that is sent for it returns at once.
        poll = self._polls.get(job.call) or service.poll_call(job.call)
        if isinstance(poll, Exception):
            raise poll
        if poll.state == "pending":
            return replace(job, state="running" if attempt else "queued")
        default_cause = "ended without a result"
        if poll.state == "forgotten":
            default_cause += ", and Modal no longer says why"
        return replace(
            job, state="failed", cause=poll.cause or attempt.get("error") or default_cause
        )

    def _read_volume_status(
        self, job: Job, record: JobRecord | None
    ) -> tuple[Job, volume.AttemptMetadata]:
        """Return the job's status on the Volume, and the last attempt of `record`, or any."""
        attempts = volume.list_attempts(self.files, job.id)
        record_attempts = [
            metadata
            for metadata in attempts
            if not record or metadata["ticket"] == record["ticket"]
        ]
        attempt: volume.AttemptMetadata = record_attempts[-1] if record_attempts else {}
        changes: dict[str, Any] = {"call": (record and record["call"]) or attempt.get("call")}
        if attempts:
            best = volume.sort_by_progress(attempts)[0]
            changes |= {key: best.get(key) for key in ("step", "eem", "kl", "finished")}
            changes["gpu"] = (best if best["finished"] else attempt).get("gpu")
            if best["finished"]:
                changes |= {"state": "failed" if best["error"] else "done", "cause": best["error"]}
        return replace(job, **changes), attempt


def _try_poll(call: str) -> service.Poll | Exception:
    """Return a service error instead of raising it. It matters only if the Volume has no result."""
    try:
        return service.poll_call(call)
    except service.SERVICE_ERRORS as error:
        return error


def _mark_unknown(job: Job, error: BaseException) -> Job:
    return replace(job, state="unknown", cause=service.describe_error(error))
