"""Finding and deleting the runs that no scout in a store refers to any longer."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

lazy from filelock import Timeout

from colorscout.errors import UserError
from colorscout.files import create_lock, glob_non_hidden
from colorscout.store.run import StoredRun
from colorscout.store.store import DEFAULT_STORE, Store


class SupersededRun(TypedDict):
    id: str
    state: str
    step: int
    bytes: int
    deleted: bool


def prune(store: str | Path = DEFAULT_STORE, *, delete: bool = False) -> list[SupersededRun]:
    """List the runs that no scout names, and that no named run starts from.

    With `delete`, also delete them, except those that another process is working on.
    """
    stored = Store(store)
    if not (stored.root / "by-id").is_dir():
        return []
    if not delete:
        return list(map(_describe_run, _find_superseded_runs(stored)))
    rows = []
    with create_lock(stored.root / "scouts" / ".lock"):  # so that no scout is recorded meanwhile
        for run in _find_superseded_runs(stored):
            row = _describe_run(run)
            rows.append(row)
            with suppress(Timeout), run.create_lock().acquire(blocking=False):
                # Renamed first, so that an interruption cannot leave half of a run.
                shutil.rmtree(run.directory.rename(run.directory.with_name(f".{run.id}.deleted")))
                row["deleted"] = True
    return rows


def _find_superseded_runs(store: Store) -> list[StoredRun]:
    if not (manifests := store.list_manifests()):
        raise UserError(f"{store.root} has runs but no scouts, so none is known to be superseded")
    named_ids = {entry.id for manifest in manifests for entry in manifest.runs.values()}
    specs = [run.read_spec() for run in map(store.get_run, named_ids) if run.has_spec]
    while specs:
        spec = specs.pop()
        for parent in filter(None, [spec.start.run if spec.start else None, spec.donor]):
            named_ids.add(store.resolve_run(parent).id)
            specs.append(parent)
    # A run with a job record and no result may have a job in flight, which needs its files.
    return [
        run
        for run in map(StoredRun, glob_non_hidden(store.root / "by-id", "*"))
        if run.id not in named_ids
        and run.directory.is_dir()
        and not run.directory.is_symlink()
        and not (store.get_job_record_path(run.id).exists() and run.needs_training)
    ]


def _describe_run(run: StoredRun) -> SupersededRun:
    state, step = "damaged", 0
    with suppress(UserError, OSError):
        state, step = run.state, run.step
    size = sum(path.stat().st_size for path in run.directory.rglob("*") if path.is_file())
    return {"id": run.id, "state": state, "step": step, "bytes": size, "deleted": False}
