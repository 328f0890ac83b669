"""Choosing how a scout's runs compute on this machine: compiling, processes and threads."""

from dataclasses import replace

from colorscout.config.hardware import Hardware
from colorscout.config.scout import Scout
from colorscout.launch.events import Event, EventCallback
from colorscout.launch.scheduler import RunRequest
from colorscout.store.store import Store
lazy from colorscout.model.compiler import should_compile
lazy from colorscout.model.devices import get_cpu_count, list_visible_gpus
lazy from colorscout.model.runtime import Runtime

MAX_DEFAULT_JOBS = 8  # each takes about 1 GB
MIN_SECONDS_FOR_THREADS = 0.005  # of one step, as estimated
MIN_SECONDS_FOR_WORKERS = 4  # of all the runs, as estimated; a worker takes 2 to 3 s to start
OVERHEAD_SECONDS_PER_RUN = 0.25


def choose_runtime(
    hardware: Hardware, requests: list[RunRequest], store: Store, report: EventCallback
) -> tuple[Runtime, int]:
    """Return the runtime and the job count. Both follow from whole runs, whatever `until` is."""
    specs = [request.spec for request in requests if store.resolve_run(request.spec).needs_training]
    if (compiled := hardware.compiled) is None:
        compiled = should_compile((spec, spec.trained_step_count) for spec in specs)
        if specs and not compiled:
            message = "training eagerly, as there are too few steps to repay compiling"
            report(Event(specs[0].id, "notice", message=message))
    runtime = Runtime.from_options(hardware.device, hardware.precision, hardware.threads, compiled)
    is_cpu_eager = runtime.device == "cpu" and not compiled
    if runtime.device == "cuda":
        capacity = len(list_visible_gpus())
    elif is_cpu_eager and sum(map(_estimate_seconds, requests)) < MIN_SECONDS_FOR_WORKERS:
        capacity = 1
    else:
        capacity = max(1, get_cpu_count() // (hardware.threads or 1))
    jobs = min(hardware.jobs or min(capacity, MAX_DEFAULT_JOBS), len(requests))
    if hardware.threads:
        return runtime, jobs
    # Threads gain nothing on such small operations, and spin badly if another process has a core.
    seconds = [spec.estimated_total_step_seconds for spec in specs]
    if is_cpu_eager and seconds and max(seconds) < MIN_SECONDS_FOR_THREADS:
        return replace(runtime, threads=1), jobs
    return runtime.divide_threads(jobs), jobs


def _estimate_seconds(request: RunRequest) -> float:
    """Return the time to train and score a whole run. A forward pass is a third of a step."""
    spec = request.spec
    point_count = 1 + len(spec.evaluation.list_steps(spec.steps))
    context_count = point_count * spec.evaluation.curve_context_count * spec.task.group_count
    context_count += sum(scored.contexts * scored.task.group_count for scored, _ in request.scores)
    step_count = spec.trained_step_count + context_count / (3 * spec.batch * spec.lines_per_row)
    return OVERHEAD_SECONDS_PER_RUN + step_count * spec.estimated_total_step_seconds


def warn_runtime_mismatch(
    scout: Scout, store: Store, hardware: Hardware, report: EventCallback
) -> None:
    """Report each stored run that was computed otherwise than `hardware` asks."""
    for scout_run in scout.runs if hardware.explicit else ():
        if (run := store.resolve_run(scout_run.spec)).state in ("done", "failed"):
            last = run.read_result()["sittings"][-1]
            if any(last.get(key) != value for key, value in hardware.explicit.items()):
                message = (
                    "it is stored already, as computed "
                    f"on {last['device']} in {last['precision']}, "
                    f"{'compiled' if last['compiled'] else 'eager'}, with {last['threads']} "
                    "thread(s); to compute it another way, use another store"
                )
                report(Event(scout_run.spec.id, "notice", message=message))
