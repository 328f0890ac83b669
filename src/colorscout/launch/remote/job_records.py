"""A store's record of each job that it has sent, which lets any later process find the job."""

import uuid
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NotRequired, TypedDict

lazy from filelock import BaseFileLock

from colorscout.config.scout import ScoutRun
from colorscout.errors import UserError
from colorscout.files import create_lock, glob_non_hidden
from colorscout.store.documents import read_document, write_document
from colorscout.store.store import Store

RETRACE_INFIX = "_retrace_"  # in the id of a job that recomputes files of a run


class JobKey(TypedDict):
    """The fields of a run that are needed to query its job."""

    id: str
    label: str
    arm: str
    steps: int


class JobRecord(JobKey):
    ticket: str
    scout: str
    round: int
    sent: str
    app: str | None
    call: str | None
    cancelled: bool
    account: NotRequired[dict[str, str]]  # the workspace and the environment
    retraces: NotRequired[str]  # for a job that recomputes files of a run: that run's id
    files: NotRequired[list[str]]  # and the names of those files


class JobRecords:
    """One record for each run, for its latest job. The key `ticket` identifies that job."""

    def __init__(self, store: Store) -> None:
        self.store, self.directory = store, store.root / "modal"

    def create_lock(self) -> BaseFileLock:
        """Return the lock that a process holds while it sends or cancels jobs."""
        return create_lock(self.directory / ".lock")

    def read_record(self, run_id: str) -> JobRecord | None:
        """Return the record of the run's job, or None."""
        path = self.store.get_job_record_path(run_id)
        return read_document(path) if path.exists() else None

    def list_records(self) -> list[JobRecord]:
        """Return every record."""
        return [read_document(path) for path in glob_non_hidden(self.directory, "*.json")]

    def write_record(self, record: JobRecord) -> None:
        """Write or replace `record`."""
        write_document(self.store.get_job_record_path(record["id"]), record)

    def list_retraces(self, run_ids: Collection[str]) -> list[JobRecord]:
        """Return the records of the jobs that recompute files of the runs `run_ids`."""
        paths = glob_non_hidden(self.directory, f"*{RETRACE_INFIX}*.json")
        return [record for record in map(read_document, paths) if record["retraces"] in run_ids]

    def create_record(
        self, scout: str, run: ScoutRun, app: str | None, account: dict[str, str], **changes: Any
    ) -> JobRecord:
        """Write and return a record before its job is sent, as a failed send may queue it."""
        record: JobRecord = {
            "ticket": uuid.uuid4().hex,
            "id": self.store.resolve_run(run.spec).id,
            "scout": scout,
            "label": run.label,
            "arm": run.arm,
            "round": run.round,
            "steps": run.spec.steps,
            "sent": datetime.now(UTC).isoformat(timespec="seconds"),
            "app": app,
            "call": None,
            "cancelled": False,
            "account": account,
        }
        record.update(changes)  # type: ignore[typeddict-item]
        self.write_record(record)
        return record

    def check_account(self, record: JobRecord | None, account: dict[str, str]) -> None:
        """Raise if `record` was sent from another workspace or environment than `account`."""
        if record and (recorded_account := record.get("account", account)) != account:
            described = "the workspace {workspace} and the environment {environment}".format_map
            raise UserError(
                f"{record['label']} was sent from {described(recorded_account)}, but Modal is now "
                f"set to {described(account)}. Switch back; or to forget that job, delete "
                f"{self.store.get_job_record_path(record['id'])}"
            )
