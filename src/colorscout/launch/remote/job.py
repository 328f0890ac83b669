"""What runs in a container. A job is safe to repeat, and returns plain data."""

import tempfile
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import modal
import modal.experimental

from colorscout.components.bundle import Bundle
from colorscout.config.lr_finder import FinderSpec
from colorscout.config.run import RunSpec
from colorscout.errors import UserError
from colorscout.formatting import format_curve_point
from colorscout.launch.events import Event
from colorscout.launch.gpus import Placement, get_price
from colorscout.launch.lr_finder import find_rate
from colorscout.launch.remote import volume
from colorscout.launch.scheduler import RunRequest
from colorscout.store.run import StoredRun
from colorscout.store.store import Store
lazy from colorscout.launch.attempts import BillingInfo
lazy from colorscout.launch.execute import execute_request
lazy from colorscout.launch.initial_state import recompute_checkpoints
lazy from colorscout.launch.remote.compile_cache import CompileCache
lazy from colorscout.model.compiler import should_compile
lazy from colorscout.model.devices import get_device_name
lazy from colorscout.model.runtime import Runtime

MAX_SAVING_FRACTION = 0.1  # of a job's time, for saving checkpoints on the Volume
MAX_RESTARTS = 20  # each start counts for at least this share of the budget, however soon it died


class JobSpec(NamedTuple):
    """Everything that a job needs."""

    request: RunRequest
    directories: dict[str, str]  # on the Volume, of the run and its ancestors, by their ids
    placement: Placement
    budget: float  # seconds, over all the job's starts
    ticket: str = ""
    finder: FinderSpec | None = None  # to probe rates in place of training
    bundle: Bundle | None = None  # the files that its components read
    finished_retraces: dict[str, str] | None = None  # the ancestor's directory, by job id
    retrace_id: str | None = None  # its directory, if it only recomputes files


def run_job(job: dict[str, Any]) -> dict[str, Any]:
    """Run one job.

    An error is returned, as a raised `TimeoutError` would look like a pending job.
    """
    try:
        job_spec: JobSpec = job["job_spec"]
        spec, root = job_spec.request.spec, Path(job["volume"])
        modal.Volume.from_name(volume.VOLUME).reload()
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            store = Store(Path(scratch, "store"))
            if job_spec.bundle:
                stack.enter_context(job_spec.bundle.unpack(Path(scratch, "project")))
            _restore_ancestors(job_spec, store, root)
            if finder := job_spec.finder:
                runtime = _choose_runtime(
                    spec, finder.estimate_total_steps(spec.trained_step_count)
                )
                return {"outcome": find_rate(spec, finder, store, runtime)}
            (_run_recompute_job if job_spec.retrace_id else _run_training_job)(
                job_spec, store, root
            )
    except Exception as error:
        traceback.print_exc()
        modal.experimental.stop_fetching_inputs()  # its GPU may be in no state for another job
        return {"error": _format_error(error)}
    return {}


def _restore_ancestors(job_spec: JobSpec, store: Store, root: Path) -> None:
    spec, files = job_spec.request.spec, volume.MountedVolume(root)
    for ancestor in (*spec.iter_ancestors(), *[spec] * bool(job_spec.retrace_id)):
        directory = job_spec.directories[ancestor.id]
        retraces = [
            k for k, trunk in (job_spec.finished_retraces or {}).items() if trunk == directory
        ]
        for source in (directory, *retraces):
            if attempts := volume.sort_by_progress(volume.list_attempts(files, source)):
                volume.restore_attempt(files, attempts[0], store.get_run(ancestor.id).directory)


def _begin_attempt(
    job_spec: JobSpec, directory: Path, previous_attempts: list[volume.AttemptMetadata]
) -> tuple[volume.AttemptWriter, Callable[[], None]]:
    """Return a new attempt, and a function that raises once the job has used up its budget."""
    # Modal's timeout is for one start, and it starts a preempted or crashed job again without end.
    min_seconds, start_time = job_spec.budget / MAX_RESTARTS, time.monotonic()
    spent = sum(
        max(m.get("seconds", 0), min_seconds)
        for m in previous_attempts
        if m["ticket"] == job_spec.ticket
    )
    call = str(modal.current_function_call_id())
    metadata: volume.AttemptMetadata = {
        "ticket": job_spec.ticket,
        "call": call,
        "finished": False,
        "step": 0,
    }
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:6]}"

    def check_budget() -> None:
        if spent + time.monotonic() - start_time >= job_spec.budget:
            raise UserError(
                f"timed out: its attempts used up its budget of {job_spec.budget:,.0f} s"
            )

    commit = modal.Volume.from_name(volume.VOLUME).commit
    return volume.AttemptWriter(directory / name, metadata, commit), check_budget


def _run_recompute_job(job_spec: JobSpec, store: Store, root: Path) -> None:
    """Recompute states and weights that a trunk did not save, and save only those."""
    request, directory = job_spec.request, str(job_spec.retrace_id)
    previous_attempts = volume.sort_by_progress(
        volume.list_attempts(volume.MountedVolume(root), directory)
    )
    if previous_attempts and previous_attempts[0]["finished"]:
        return
    attempt, check_budget = _begin_attempt(job_spec, root / directory, previous_attempts)
    run, runtime = store.get_run(request.spec.id), _choose_runtime(request.spec, request.until)
    output_directory = store.root / "output"
    output_directory.mkdir(parents=True)
    # It has no checkpoints, so a start that dies counts for half of the budget, or one timeout.
    attempt.save_files(
        output_directory, {"gpu": get_device_name(runtime.device), "seconds": job_spec.budget / 2}
    )
    check_budget()
    CompileCache(root, request.spec, get_device_name(runtime.device)).load_artifacts()
    recompute_checkpoints(
        request.spec,
        store,
        runtime,
        attempt.write_log,
        request.required_weights,
        request.required_states,
    )
    for path in (
        *map(run.get_weights_path, request.required_weights),
        *map(run.get_state_path, request.required_states),
    ):
        path.rename(output_directory / path.name)
    attempt.save_files(output_directory, {"finished": True, "step": request.until, "error": None})


def _run_training_job(job_spec: JobSpec, store: Store, root: Path) -> None:
    """Train on the container's disk, and copy the run's directory to the Volume periodically."""
    spec, start_time = job_spec.request.spec, time.monotonic()
    run, directory = store.get_run(spec.id), job_spec.directories[spec.id]
    previous_attempts = volume.sort_by_progress(
        volume.list_attempts(volume.MountedVolume(root), directory)
    )
    if previous_attempts and previous_attempts[0]["finished"]:
        return
    attempt, check_budget = _begin_attempt(job_spec, root / directory, previous_attempts)
    next_save = 0.0

    def save_attempt(metadata: volume.AttemptMetadata) -> None:
        attempt.save_files(run.directory, metadata | {"seconds": time.monotonic() - start_time})

    def handle_event(event: Event) -> None:
        nonlocal next_save
        if event.message:
            attempt.write_log(event.message)
        if row := event.row:
            attempt.write_log(f"step {event.step:,}/{spec.steps:,}  {format_curve_point(row)}")
            attempt.metadata |= {"step": event.step, "eem": row.get("eem"), "kl": row["kl"]}
            cache.save_artifacts()
            has_checkpoint = event.step > spec.first_step
            if has_checkpoint and (now := time.monotonic()) >= next_save:
                save_attempt({})
                next_save = now + (time.monotonic() - now) / MAX_SAVING_FRACTION
        check_budget()

    try:
        _restore_checkpoint(previous_attempts, root, run, attempt)
        runtime = _choose_runtime(spec, spec.trained_step_count)
        gpu = get_device_name(runtime.device)
        first_step = attempt.metadata["step"]
        attempt.write_log(
            f"{attempt.directory.name}: on {gpu}, from step {first_step:,} of {spec.steps:,}"
        )
        save_attempt({"gpu": gpu})
        if (cache := CompileCache(root, spec, gpu)).load_artifacts():
            attempt.write_log("took the compiled step from the Volume")
        billed = job_spec.placement.get_billed_gpu(gpu)
        billing = BillingInfo(attempt.metadata["call"], billed, get_price(billed))
        execute_request(job_spec.request, store, runtime, handle_event, billing)
    except Exception as error:
        attempt.write_log(traceback.format_exc())
        save_attempt({"error": _format_error(error)})
        raise
    if run.needs_training:
        attempt.write_log(f"paused at step {run.step:,}")
        return save_attempt({"paused": True, "step": run.step})
    if run.state == "done":
        attempt.metadata |= {"eem": run.read_scores()["eem"], "kl": run.read_scores()["kl"]}
    attempt.write_log(run.read_result().get("error", "finished"))
    save_attempt({"finished": True, "error": run.read_result().get("error")})


def _restore_checkpoint(
    previous_attempts: list[volume.AttemptMetadata],
    root: Path,
    run: StoredRun,
    attempt: volume.AttemptWriter,
) -> None:
    for manifest in previous_attempts:
        try:
            volume.restore_attempt(volume.MountedVolume(root), manifest, run.directory)
        except (volume.ChecksumError, FileNotFoundError) as error:
            attempt.write_log(f"not resuming from {manifest['directory']}: {error}")
        else:
            attempt.metadata |= {
                "step": manifest["step"],
                "eem": manifest.get("eem"),
                "kl": manifest.get("kl"),
            }
            return


def _choose_runtime(spec: RunSpec, steps: int) -> Runtime:
    # With a GPU attached, insist on it, or a broken driver would mean CPU steps at a GPU's price.
    if Path("/dev/nvidiactl").exists():
        return Runtime.from_options("cuda")
    return Runtime.from_options(compiled=should_compile([(spec, steps)]))


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"raised {type(error).__name__}: {error}"
