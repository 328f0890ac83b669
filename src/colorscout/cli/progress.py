"""Progress of a scout: a bar for each run in a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from colorscout.cli.output import err
from colorscout.config.scout import Scout
from colorscout.formatting import format_curve_point, format_duration
from colorscout.launch.events import Event

SECONDS_BETWEEN_LINES = 20


@contextmanager
def show_progress(scout: Scout) -> Iterator[Callable[[Event], None]]:
    """Yield a callback that displays the events of the scout's runs."""
    runs = {run.spec.id: run for run in scout.runs}
    bars: dict[str, TaskID] = {}
    announced: set[str] = set()
    next_line: dict[str, float] = {}
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.completed:,}/{task.total:,}"),
        TextColumn("{task.fields[status]}"),
        TimeRemainingColumn(compact=True),
        console=err,
        transient=True,
        refresh_per_second=2,
        disable=not err.is_terminal,
    )

    def handle_event(event: Event) -> None:
        label, steps = runs[event.id].label, runs[event.id].spec.steps
        if event.kind == "started":
            resumed = f"resuming at step {event.step:,} of" if event.step else "training for"
            err.print(f"{label}: {resumed} {steps:,} steps")
            bars[event.id] = progress.add_task(
                label, total=steps, completed=event.step, status="preparing the step"
            )
        elif event.kind == "progress":
            progress.update(bars[event.id], completed=event.step)
            if row := event.row:
                status = format_curve_point(row)
                progress.update(bars[event.id], status=status)
                is_due = time.monotonic() > next_line.get(event.id, 0)
                if progress.disable and is_due and row["step_seconds"]:  # 0 before the first step
                    next_line[event.id] = time.monotonic() + SECONDS_BETWEEN_LINES
                    remaining = format_duration((steps - event.step) * row["step_seconds"])
                    err.print(f"{label}: step {event.step:,}/{steps:,}  {status}  {remaining} left")
        elif event.kind == "notice":
            err.print(f"{label}: {event.message}")
        elif event.kind == "waiting":
            if event.id not in announced:
                err.print(f"{label}: another worker is training it; waiting")
        else:
            if event.kind == "error":
                err.print(f"{label} failed: {event.message}")
            if event.id in bars:
                progress.remove_task(bars.pop(event.id))

        announced.add(event.id)

    with progress:
        yield handle_event
