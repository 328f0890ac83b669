"""`submit`, `status`, `logs`, `fetch` and `cancel`."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import err, out, print_json, print_table
from colorscout.cli.report import write_report
from colorscout.cli.scouts import format_modal_cells, show_results
from colorscout.config.scout import Scout
from colorscout.formatting import format_cost, format_count, format_duration, format_number
lazy from colorscout.launch.remote.job_status import Job
lazy from colorscout.launch.remote.submission import SubmissionPlan

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.5, 20
UNKNOWN_STATE_TIMEOUT = 600  # seconds to wait for jobs of which Modal says nothing

target = options.combine_options(
    click.argument("target", metavar="[SCOUT|RUN]", required=False),
    options.only,
    options.overrides,
    options.store,
)


@click.command()
@options.chosen_runs
@options.gpu
@options.modal_jobs
@options.spending
@options.until
@click.option("--wait", is_flag=True, help="Wait for the jobs, fetch them, and write the report.")
@options.no_png
@options.store
@options.as_json
def submit(
    scout: str,
    rounds: tuple[int, ...],
    only: tuple[str, ...],
    overrides: tuple[str, ...],
    max_dollars: float | None,
    yes: bool,
    until: float | None,
    wait: bool,
    png: bool,
    store: Path,
    as_json: bool,
    **placement_options: Any,
) -> None:
    """Send the runs of SCOUT that are neither finished nor in flight to Modal.

    It shows the time and the cost, and asks first. The jobs continue after this command ends.
    """
    selected = options.load_selected_scout(scout, overrides, only, rounds)
    placement = options.parse_placement(**placement_options)
    try:
        while True:
            plan = cs.submit(
                selected,
                store,
                placement,
                until=until,
                max_dollars=max_dollars,
                review=create_reviewer(yes),
            )
            err.print(
                f"Sent {format_count(len(plan.rows), 'job')}. `colorscout status {scout}` follows "
                f"them, and `colorscout fetch {scout}` brings them here."
            )
            jobs = _watch_jobs(lambda: cs.status(selected, store)) if wait else []
            if not _has_pending_wave(plan, jobs):
                break
            max_dollars = max_dollars and max(0, max_dollars - plan.dollars)
    except KeyboardInterrupt:
        err.print(
            "\nInterrupted. Jobs already sent continue; the same command sends only the rest."
        )
        raise SystemExit(130) from None
    if wait:
        jobs = cs.fetch(selected, store)
        show_results(selected, store, as_json)
        write_report(selected, store, png)
        due = [job for job in jobs if job.state != "paused"]
        _exit_on_failure([job for job in due if job.state != "done" or not job.fetched])
    else:
        if as_json:
            print_json({"sent": plan.rows, "skipped": [asdict(job) for job in plan.skipped]})
        _exit_on_failure(
            [job for job in plan.skipped if job.state == "failed" and not job.finished]
        )


def _has_pending_wave(plan: SubmissionPlan, jobs: list[Job]) -> bool:
    """Return whether screened runs or branches are waiting, and the last wave had no failure."""
    waiting = [job for job in jobs if job.state in ("paused", "unsent")]
    all_succeeded = all(job in waiting or job.state == "done" or job.finished for job in jobs)
    has_progress = plan.rows or any(job.state in ("queued", "running") for job in plan.skipped)
    return bool(waiting and all_succeeded and has_progress)


def create_reviewer(yes: bool) -> Callable[[SubmissionPlan], None]:
    """Return a `review` callback that prints a plan, and unless `yes`, asks for confirmation."""

    def review_plan(plan: SubmissionPlan) -> None:
        for notice in dict.fromkeys(plan.notices):
            err.print(f"Note: {notice}")
        for job in plan.skipped:
            if not job.fetched:
                err.print(f"{job.label} is not sent, as it is {_format_state(job)}")
        if not plan.rows:
            return
        print_table(
            ["run", "steps", "time", "cost"],
            (
                [row["label"], f"{row['steps_left']:,}", *format_modal_cells(row)]
                for row in plan.rows
            ),
            console=err,
        )
        err.print(
            f"\n{format_count(len(plan.rows), 'job')} on {' or '.join(plan.placement.gpus)}, up "
            f"to {plan.placement.jobs} at once: about {format_duration(plan.wall_seconds)}, which "
            f"is {format_duration(plan.seconds)} of GPU time, for about "
            f"{format_cost(plan.dollars)}. A job times out after {format_duration(plan.timeout)}, "
            "and has twice that over all its starts."
        )
        if not yes:
            click.confirm("Send?", abort=True, err=True)
        err.print("Sending. The first time, Modal builds the image, which takes some minutes.")

    return review_plan


@click.command()
@target
@click.option("--watch", is_flag=True, help="Show each change, until no job is in flight.")
@options.as_json
def status(watch: bool, as_json: bool, **selected: Any) -> None:
    """Show how the jobs of a scout stand, or all that this store has sent."""
    arguments = _resolve_target(**selected)
    _print_jobs(
        _watch_jobs(lambda: cs.status(*arguments)) if watch else cs.status(*arguments), as_json
    )


@click.command()
@target
@options.as_json
def logs(as_json: bool, **selected: Any) -> None:
    """Show the logs of jobs on Modal."""
    logs_by_label = cs.logs(*_resolve_target(**selected))
    if as_json:
        return print_json(logs_by_label)
    for label, text in logs_by_label.items():
        out.print(f"── {label}\n{text or 'It has no log yet.'}", soft_wrap=True)


@click.command()
@target
@options.as_json
def fetch(as_json: bool, **selected: Any) -> None:
    """Copy finished and paused runs from Modal into the store, checking their hashes."""
    jobs = cs.fetch(*_resolve_target(**selected))
    _print_jobs(jobs, as_json)
    _exit_on_failure(
        [
            job
            for job in jobs
            if job.state == "unknown"
            or (job.finished and not job.fetched)
            or (job.state == "paused" and job.cause)
        ]
    )


@click.command()
@target
@options.as_json
def cancel(as_json: bool, **selected: Any) -> None:
    """Stop jobs on Modal. Submitting them again resumes from their checkpoints.

    Exits with 1 if a job could not be stopped.
    """
    stopped = cs.cancel(*_resolve_target(**selected))
    _print_jobs(stopped, as_json, empty_message="No job was in flight.")
    if any(job.state != "cancelled" for job in stopped):
        raise SystemExit(1)


def _resolve_target(
    target: str | None, only: tuple[str, ...], overrides: tuple[str, ...], store: Path
) -> tuple[Scout | str | None, Path, tuple[str, ...]]:
    if overrides and not target:
        raise cs.UserError("--set names a trial of a scout, so name that scout too")
    return target and options.resolve_scout(target, overrides), store, only


def _watch_jobs(query_jobs: Callable[[], list[Job]]) -> list[Job]:
    shown: set[str] = set()
    delay, last_seen = MIN_POLL_SECONDS, time.monotonic()
    while True:
        jobs = query_jobs()
        lines = [
            f"{job.label}: {_format_state(job)}  {'  '.join(_format_progress(job))}".strip()
            for job in jobs
        ]
        for line in lines:
            if line not in shown:
                err.print(line)
        shown, states = set(lines), {job.state for job in jobs}
        if states & {"queued", "running"}:
            last_seen = time.monotonic()
        elif (
            not states & {"unknown", "unconfirmed"}
            or time.monotonic() > last_seen + UNKNOWN_STATE_TIMEOUT
        ):
            return jobs
        time.sleep(delay)
        delay = min(1.3 * delay, MAX_POLL_SECONDS)


def _print_jobs(
    jobs: list[Job], as_json: bool, empty_message: str = "No job has been sent."
) -> None:
    if as_json:
        return print_json([asdict(job) for job in jobs])
    if not jobs:
        return err.print(empty_message)
    print_table(
        ["run", "state", "step", "EEM", "KL", "device", "fetched"],
        (
            [
                job.label,
                job.state,
                f"{job.step:,}/{job.steps:,}",
                format_number(job.eem),
                format_number(job.kl),
                job.gpu or "–",
                "yes" if job.fetched else "no",
            ]
            for job in jobs
        ),
    )
    for job in jobs:
        if job.cause:
            out.print(f"{job.label}: {job.cause}", soft_wrap=True)


def _format_state(job: Job) -> str:
    return f"{job.state} ({job.cause})" if job.cause else job.state


def _format_progress(job: Job) -> list[str]:
    scores = [f"EEM {format_number(job.eem)}"] * (job.eem is not None) + [
        f"KL {format_number(job.kl)}"
    ]
    return [f"step {job.step:,}/{job.steps:,}", *scores] if job.step else []


def _exit_on_failure(failed_jobs: list[Job]) -> None:
    for job in failed_jobs:
        err.print(f"{job.label} gave no scores here: it is {_format_state(job)}")
    if failed_jobs:
        raise SystemExit(1)
