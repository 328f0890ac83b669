"""Running a scout on this machine, with one process a core or a GPU when it has several runs."""

import itertools
import json
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Lock

from colorscout.config.hardware import Hardware
from colorscout.config.scout import Scout
from colorscout.errors import UserError
from colorscout.evaluation.tables import Row, results
from colorscout.launch.events import Event, EventCallback
from colorscout.launch.preparation import (
    find_errors,
    list_dry_run_notices,
    mark_refused_runs,
    prepare_scout,
    remove_refused_requests,
)
from colorscout.launch.runtime_selection import choose_runtime, warn_runtime_mismatch
from colorscout.launch.scheduler import RunErrors, RunRequest, build_requests
from colorscout.plain_data import to_plain_data
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store
lazy from colorscout.components.isolation import process_lock
lazy from colorscout.launch import worker
lazy from colorscout.launch.wandb_logger import log_to_wandb
lazy from colorscout.model.devices import list_visible_gpus
lazy from colorscout.model.runtime import Runtime


class IncompleteRunError(UserError):
    """Some runs could not be trained or scored. The others were."""


def print_notices(event: Event) -> None:
    """Print a notice or an error to stderr. This is the default `report` of `run`."""
    if event.kind in ("notice", "error"):
        print(f"run {event.id}: {event.message}", file=sys.stderr)


def run(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    *,
    until: float | None = None,
    jobs: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    compiled: bool | None = None,
    report: EventCallback = print_notices,
    wandb: str | None = None,
) -> list[Row]:
    """Train and score the selected runs of `scout` that the store lacks; return their results.

    `until` pauses each run at a step, or at a fraction of its length. `jobs` runs train at once,
    each with `threads` threads. `report` gets each `Event`, and `wandb` names a W&B project that
    gets the curves. A run that diverges is stored as failed. Any other failure raises a
    `UserError`, after the other runs have been attempted.
    """
    hardware = Hardware.from_options(
        device=device, precision=precision, threads=threads, jobs=jobs, compiled=compiled
    )
    stored = Store(store)
    prepared = prepare_scout(scout, stored)
    if report is print_notices:  # the command line prints these itself
        for message in prepared.find_report_errors():
            warnings.warn(message, stacklevel=2)
    labels, report_lock = {run.spec.id: run.label for run in prepared.runs}, Lock()
    logger = nullcontext(report) if wandb is None else log_to_wandb(wandb, prepared, stored, report)
    with logger as callback:

        def report_with_label(event: Event) -> None:
            with report_lock:  # each worker's events arrive on a thread of their own
                callback(event._replace(label=labels[event.id]))

        _complete_runs(prepared, stored, hardware, to_plain_data(until), report_with_label)
    return results(prepared, store)


def _complete_runs(
    scout: Scout, stored: Store, hardware: Hardware, until: float | None, report: EventCallback
) -> None:
    errors: RunErrors = {}
    ended_ids: set[str] = set()

    def handle_event(event: Event) -> None:
        if event.kind == "error":
            errors[event.id, None] = event.message
        if event.kind == "ended":
            ended_ids.add(event.id)
        report(event)

    def list_pending() -> list[RunRequest]:
        requests = build_requests(scout, stored, until).values()
        return [
            request for request in requests if request.is_pending(stored.resolve_run(request.spec))
        ]

    for notice in list_dry_run_notices(scout):
        report(notice)
    warn_runtime_mismatch(scout, stored, hardware, report)
    if not (requests := list_pending()):
        stored.record_scout(scout)
        return

    runtime, jobs = choose_runtime(hardware, requests, stored, report)
    stored.record_scout(scout)
    errors |= find_errors(requests)[0]
    for (id_, key), message in list(errors.items()):
        left_out = Event(id_, "notice", message=f"an evaluation is left out: {message}")
        report(left_out if key else Event(id_, "error", message=message))
    mark_refused_runs(errors, stored)
    # Each pass takes screened runs to their next point. One that changes nothing is the last.
    attempted = list[RunRequest]()
    while requests := [
        pending
        for pending in remove_refused_requests(list_pending(), errors)
        if pending not in attempted and pending.is_pending(stored.resolve_run(pending.spec))
    ]:
        _dispatch_requests(requests, stored, runtime, min(jobs, len(requests)), handle_event)
        attempted += requests
    # An evaluation whose inputs cannot be identified is never current, though it was computed.
    completed = ended_ids - {id_ for id_, _ in errors}
    unfinished = {
        pending.spec.id
        for pending in list_pending()
        if pending.spec.id not in completed or pending.needs_steps(stored.resolve_run(pending.spec))
    }
    if unfinished:
        causes = {
            id_: f"an evaluation failed: {m}" if key else m for (id_, key), m in errors.items()
        }
        raise IncompleteRunError(
            "\n".join(
                f"{run.label} is unfinished: {causes.get(run.spec.id, 'its process ended early')}"
                for run in scout.runs
                if run.spec.id in unfinished
            )
        )


def create_worker_environments(device: str, jobs: int) -> list[dict[str, str]]:
    """Return each worker's environment. On CUDA, the workers take the visible GPUs in turn."""
    if device != "cuda":
        return [dict(os.environ)] * jobs
    gpus = itertools.islice(itertools.cycle(list_visible_gpus()), jobs)
    return [os.environ | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]


def _dispatch_requests(
    requests: list[RunRequest], store: Store, runtime: Runtime, jobs: int, report: EventCallback
) -> None:
    if jobs == 1 and process_lock.acquire(blocking=False):  # else another thread is training here
        try:
            return worker.process_requests(requests, store, runtime, report)
        finally:
            process_lock.release()

    # Plain subprocesses: unlike multiprocessing, they ask nothing of the calling script.
    job = pickle.dumps((sys.path, requests, store.root, runtime))
    command, pipe = [sys.executable, "-P", "-m", "colorscout.launch.worker"], subprocess.PIPE
    workers = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        for environment in create_worker_environments(runtime.device, jobs)
    ]

    def forward_events(process: subprocess.Popen[bytes]) -> None:
        with process:
            assert process.stdin and process.stdout
            process.stdin.write(job)
            process.stdin.close()
            for line in process.stdout:
                report(Event(*json.loads(line)))

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(forward_events, workers))
        finally:
            for process in workers:
                process.terminate()
