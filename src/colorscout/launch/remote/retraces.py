"""Jobs that recompute what a trunk did not save, once, for all the branches that wait for it."""

from collections import defaultdict
from typing import NamedTuple

from colorscout.config.run import RunSpec
from colorscout.files import compute_digest
from colorscout.launch.remote.job_records import RETRACE_INFIX, JobRecords
from colorscout.launch.remote.job_status import IN_FLIGHT, Job, StatusSnapshot
from colorscout.launch.scheduler import RunRequest, count_steps_to
from colorscout.store.run import parse_step_file
from colorscout.store.store import Store


class Retrace(NamedTuple):
    id: str  # of the job, and of its directory on the Volume
    trunk_id: str
    files: list[str]
    request: RunRequest
    steps: int


class RetracePlanner:
    def __init__(self, snapshot: StatusSnapshot, jobs: dict[str, Job], store: Store) -> None:
        self._snapshot, self._store = snapshot, store
        self._missing: dict[str, set[str]] = defaultdict(set)  # by trunk id
        self._trunks: dict[str, RunSpec] = {}
        self._saved: dict[str, set[str]] = {}
        self._records = [
            (record, jobs[record["id"]]) for record in JobRecords(store).list_retraces(jobs)
        ]

    def require_files(self, request: RunRequest) -> bool:
        """Return whether the Volume has what a branch needs of its trunk; if not, plan a job."""
        if not (start := request.spec.start):
            return True
        trunk, run = self._store.resolve_run(start.run), self._store.resolve_run(request.spec)
        needed = {trunk.get_weights_path(step).name for step in request.list_trunk_weights(run)}
        needed.add(trunk.get_state_path(start.at).name)
        if trunk.id not in self._saved:
            self._saved[trunk.id] = self._snapshot.list_files(trunk.id)
        needed -= self._saved[trunk.id]
        records = [pair for pair in self._records if pair[0]["retraces"] == trunk.id]
        needed -= {name for record, job in records if job.finished for name in record["files"]}
        pending = {
            name for record, job in records if job.state in IN_FLIGHT for name in record["files"]
        }
        self._trunks[trunk.id] = start.run
        self._missing[trunk.id] |= needed - pending
        return not needed

    def list_finished(self, spec: RunSpec) -> dict[str, str]:
        """Return the trunk's id by job id, for the finished retraces of the ancestors of `spec`."""
        ancestor_ids = {self._store.resolve_run(ancestor).id for ancestor in spec.iter_ancestors()}
        return {
            job.id: record["retraces"]
            for record, job in self._records
            if job.finished and record["retraces"] in ancestor_ids
        }

    def delete_dead_records(self) -> None:
        """Forget the retraces that failed or were cancelled. What is still needed is planned."""
        for _, job in self._records:
            if job.state in ("failed", "cancelled"):
                self._store.get_job_record_path(job.id).unlink(missing_ok=True)

    def list_planned(self) -> list[Retrace]:
        """Return a job for each trunk that lacks files which no pending job will write."""
        return [
            self._plan_retrace(id_, sorted(files)) for id_, files in self._missing.items() if files
        ]

    def _plan_retrace(self, trunk_id: str, files: list[str]) -> Retrace:
        spec, steps_by_kind = self._trunks[trunk_id], defaultdict(set)
        for kind, step in filter(None, map(parse_step_file, files)):
            steps_by_kind[kind].add(step)
        states, weights = frozenset(steps_by_kind["state"]), frozenset(steps_by_kind["weights"])
        saved = filter(None, map(parse_step_file, self._saved[trunk_id]))
        saved_states = [step for kind, step in saved if kind == "state"]
        return Retrace(
            f"{trunk_id}{RETRACE_INFIX}{compute_digest(files)[:8]}",
            trunk_id,
            files,
            RunRequest(
                spec, max(states | weights), required_states=states, required_weights=weights
            ),
            count_steps_to(states | weights, saved_states, spec.first_step),
        )
