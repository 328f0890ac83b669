"""`run`, `plan` and `results`."""

from pathlib import Path
from typing import Any

import click

from colorscout.cli import options
from colorscout.cli.output import err, print_json, print_table
from colorscout.cli.report import write_report
from colorscout.config.criteria import parse_criterion
from colorscout.config.evaluation import parse_draw
from colorscout.errors import UserError
from colorscout.evaluation import tables
from colorscout.evaluation.runs import list_runs, select_runs
from colorscout.evaluation.tables import Row
from colorscout.files import to_csv
from colorscout.formatting import (
    format_cost,
    format_criteria_met,
    format_distinct_pair,
    format_duration,
    format_measure,
    format_number,
    format_seed_count,
)
from colorscout.launch import local, plans
from colorscout.launch.preparation import prepare_scout
from colorscout.store.manifest import Manifest
from colorscout.store.store import ScoutLike, Store
lazy from colorscout.cli.progress import show_progress

MAX_LISTED_RUNS = 12  # of the runs that have no scores
DISPLAYED_COLUMNS = ("steps", "eem", "kl", "ceiling", "pass_line", "loss", "bayes_loss")


@click.command()
@options.chosen_runs
@options.until
@click.option("--jobs", type=click.IntRange(1, 256), help="Runs at once.  [default: one a core]")
@options.runtime
@options.compiled
@click.option("--wandb", metavar="PROJECT", help="Also send the curves to this W&B project.")
@options.no_png
@options.store
@options.as_json
def run(
    scout: str,
    rounds: tuple[int, ...],
    only: tuple[str, ...],
    overrides: tuple[str, ...],
    png: bool,
    store: Path,
    as_json: bool,
    **runtime: Any,
) -> None:
    """Train and score the runs of SCOUT that the store lacks, and write its report.

    SCOUT is a TOML file, or a shipped scout such as `quick`. An interrupted run resumes where it
    stopped. Exits with 1 if a run diverged.
    """
    selected, first_error = options.load_selected_scout(scout, overrides, only, rounds), None
    if overrides:
        err.print(f"This trial is recorded as {selected.name}")
    try:
        selected = prepare_scout(selected, Store(store))
        with show_progress(selected) as report:
            local.run(selected, store, report=report, **runtime)
    except KeyboardInterrupt:
        err.print("\nInterrupted. The same command resumes from the last checkpoint.")
        raise SystemExit(130) from None
    except local.IncompleteRunError as error:
        first_error = error
    try:
        show_results(selected, store, as_json)
        write_report(selected, store, png)
    except UserError, OSError:
        if not first_error:  # which is raised below
            raise
    if first_error:
        raise first_error
    if any(Store(store).resolve_run(item.spec).state == "failed" for item in selected.runs):
        raise SystemExit(1)


@click.command()
@options.chosen_runs
@options.gpu
@options.modal_jobs
@options.store
@options.as_json
def plan(
    scout: str,
    rounds: tuple[int, ...],
    only: tuple[str, ...],
    overrides: tuple[str, ...],
    gpu: str | None,
    jobs: int,
    store: Path,
    as_json: bool,
) -> None:
    """List each run of SCOUT with its state, its time here, and its time and cost on Modal."""
    selected = options.load_selected_scout(scout, overrides, only, rounds)
    placement = options.parse_placement(gpu, jobs=jobs)
    rows = plans.plan(selected, store, placement)
    if as_json:
        return print_json(rows)
    print_table(
        ["run", "id", "round", "state", "steps", "time here", f"on {placement.gpus[0]}", "cost"],
        (
            [
                *(row["label"], row["id"], str(row["round"]), row["state"]),
                f"{row['steps']:,}",
                f"{format_duration(row['seconds'])}, {row['estimate']}" if row["estimate"] else "",
                *format_modal_cells(row),
            ]
            for row in rows
        ),
    )
    pending = {row["id"]: row for row in rows if row["estimate"]}.values()
    local_seconds = sum(row["seconds"] for row in pending)
    modal_seconds = sum(row["modal_seconds"] for row in pending)
    wall_seconds = plans.estimate_wall_seconds(list(pending), placement.jobs)
    totals = (
        f": about {format_duration(local_seconds)} of steps here, one run at a time. On Modal, "
        f"about {format_duration(wall_seconds)} with up to {placement.jobs} at once, which is "
        f"{format_duration(modal_seconds)} of GPU time, for "
        f"{format_cost(modal_seconds * placement.price)}"
    )
    click.echo(f"\n{len(pending)} to train{totals if pending else ''}.")


def format_modal_cells(row: plans.ModalEstimate) -> list[str]:
    """Return the cells for a row's time and cost on Modal."""
    if not row["modal_estimate"]:
        return ["", ""]
    return [
        f"{format_duration(row['modal_seconds'])}, {row['modal_estimate']}",
        format_cost(row["modal_dollars"]),
    ]


@click.command()
@click.argument("scout")
@options.overrides
@options.scored_on
@click.option(
    "--by",
    type=click.Choice(["run", "arm"], case_sensitive=False),
    default="run",
    show_default=True,
    help="A row for each run, or each arm's means.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with each setting that varies.")
@options.store
@options.as_json
def results(
    scout: str, overrides: tuple[str, ...], store: Path, as_json: bool, **view: Any
) -> None:
    """Show the scores of SCOUT's finished runs.

    A file means that file as it now stands. A bare name means the scout as it was last run.
    """
    if as_json and view["as_csv"]:
        raise UserError("--csv does not go with --json; keep one")
    show_results(options.resolve_scout(scout, overrides), store, as_json, **view)


def show_results(
    scout: ScoutLike,
    root: Path,
    as_json: bool,
    as_csv: bool = False,
    by: str = "run",
    on: str | None = None,
    draw: str = "test",
) -> None:
    """Print the scores of the scout's finished runs, and why any other has none."""
    store = Store(root)
    manifest, runs = select_runs(scout, store, on, parse_draw(draw))
    rows = tables.build_rows(by, runs)
    if as_json:
        print_json(rows)
    elif as_csv:
        click.echo(to_csv(*tables.build_flat_table(by, runs)), nl=False)
    elif rows:
        _print_rows(rows, by, manifest)
    unscored = [run for run in list_runs(manifest, store) if run.state != "done"]
    if len(unscored) == len(manifest.runs) and not any(run.stored.has_spec for run in unscored):
        return err.print(f"{manifest.name} is not run in the store {root}")
    unscored.sort(key=lambda run: run.state != "failed")
    for run in unscored[:MAX_LISTED_RUNS]:
        err.print(f"{run.label} {run.missing_reason}")
    if unlisted_count := len(unscored[MAX_LISTED_RUNS:]):
        err.print(f"{unlisted_count} more have no scores; `colorscout plan` lists them")


def _print_rows(rows: list[Row], by: str, manifest: Manifest) -> None:
    """Print one table for the color task's rows, and one for those of other tasks."""
    color_rows, other_rows = (
        [row for row in rows if ("loss" in row) == flag] for flag in (False, True)
    )
    for group, format_scores in (color_rows, _format_color_scores), (other_rows, _format_losses):
        cells = [
            (
                {"run": row["label"]}
                if by == "run"
                else {"arm": row["arm"], "seeds": format_seed_count(row)}
            )
            | {"steps": f"{row['steps']:,}"}
            | format_scores(row, "se" if by == "run" else "sd")
            | (_format_criteria(row, manifest) if manifest.criteria else {})
            | ({"time": format_duration(row["seconds"])} if by == "run" else {})
            for row in group
        ]
        if cells:
            print_table(list(cells[0]), (list(row.values()) for row in cells))
    if manifest.criteria:
        err.print(f"Criteria: {', '.join(str(parse_criterion(c)) for c in manifest.criteria)}")
    if screened := [row["arm"] for row in rows if row.get("screened")]:
        err.print(f"Screened, so their seeds are not a random sample: {', '.join(screened)}")


def _format_color_scores(row: Row, spread: str) -> dict[str, str]:
    eem, pass_line = format_distinct_pair(row["eem"], row["pass_line"])
    is_close = f"{row['eem']:.3f}" == f"{row['pass_line']:.3f}"
    return {
        "EEM": format_number(row["eem"], row[f"eem_{spread}"], len(eem) - 2 if is_close else 3),
        "KL": format_number(row["kl"], row[f"kl_{spread}"]),
        "ceiling": format_number(row["ceiling"]),
        "pass line": pass_line if is_close else format_number(row["pass_line"]),
    } | ({"pass": f"{row['passed']} of {row['seeds'] + row['failed']}"} if "passed" in row else {})


def _format_criteria(row: Row, manifest: Manifest) -> dict[str, str]:
    names = tables.list_criteria_columns(manifest, DISPLAYED_COLUMNS)
    return {name: format_measure(row[name]) for name in names} | {
        "criteria met": format_criteria_met(row)
    }


def _format_losses(row: Row, spread: str) -> dict[str, str]:
    return {
        "KL": format_number(row["kl"], row[f"kl_{spread}"], 5),
        "loss": format_number(row["loss"], row[f"loss_{spread}"], 5),
        "Bayes loss": format_number(row["bayes_loss"], digits=5),
    }
