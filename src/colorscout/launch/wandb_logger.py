"""Live curves in Weights & Biases, with one W&B run for each run that trains.

W&B gets a run's label, its settings and its curve: no code, console output or machine details.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

lazy import wandb

from colorscout.config.scout import Scout, flatten_settings
from colorscout.errors import UserError
from colorscout.launch.events import Event, EventCallback
from colorscout.store.store import Store

SETTINGS: dict[str, Any] = {
    "console": "off",
    "quiet": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


@contextmanager
def log_to_wandb(
    project: str, scout: Scout, store: Store, report: EventCallback
) -> Iterator[EventCallback]:
    """Yield a callback that logs each row of a curve to `project`, and then calls `report`."""
    if not find_spec("wandb"):
        raise UserError("--wandb needs the package wandb; install colorscout[wandb]")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it is on even in offline mode
    try:
        settings = wandb.Settings(project=project, **SETTINGS)
        if wandb.setup().settings.mode in ("online", "shared"):
            wandb.login()
    except (wandb.Error, ValueError) as error:
        raise UserError(f"cannot log to the W&B project {project!r}: {error}") from None
    runs, labels = {r.spec.id: r for r in scout.runs}, {r.spec.id: r.label for r in scout.all_runs}
    active: dict[str, wandb.Run] = {}

    def log_event(event: Event) -> None:
        run = runs[event.id]
        if event.kind == "started":
            active[event.id] = wandb.init(
                dir=store.root,
                id=event.id,
                resume="allow",
                name=run.label,
                group=scout.name,
                config={"arm": run.arm} | flatten_settings(run.spec, labels, run.sheet_names),
                reinit="create_new",
                settings=settings,
            )
        elif event.row and event.id in active:
            active[event.id].log(event.row, step=event.step, commit=True)
        elif event.kind in ("ended", "error") and event.id in active:
            has_failed = event.kind == "error" or store.resolve_run(run.spec).state == "failed"
            active.pop(event.id).finish(exit_code=int(has_failed))

    def handle_event(event: Event) -> None:
        try:
            log_event(event)
        except wandb.Error as error:  # training goes on, and the store keeps the curve
            report(
                Event(event.id, "notice", message=f"W&B logging failed: {error}", label=event.label)
            )
        report(event)

    try:
        yield handle_event
    finally:
        for wandb_run in active.values():
            wandb_run.finish(exit_code=1)
