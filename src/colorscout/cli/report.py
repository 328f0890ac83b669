"""`figures`."""

from pathlib import Path
from typing import Any

import click
from rich.text import Text

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import err
from colorscout.store.store import ScoutLike

SLOW_STAGES = ("probing", "removing", "exporting")  # which is announced in a log too


@click.command()
@click.argument("scout")
@options.overrides
@options.scored_on
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory to write to.  [default: STORE/reports/SCOUT]",
)
@click.option(
    "--format",
    "formats",
    default="png",
    show_default=True,
    metavar="png,svg,pdf",
    help="Of the pictures.",
)
@click.option(
    "--figure",
    "only",
    multiple=True,
    metavar="NAME",
    help="Draw pictures of just the figures that match, such as curves or 'leak-*'.",
)
@click.option("--width", default=1040, show_default=True, help="Of the pictures, in pixels.")
@options.no_png
@options.store
def figures(scout: str, overrides: tuple[str, ...], store: Path, **settings: Any) -> None:
    """Write SCOUT's report: an HTML page, and each figure as CSV and as pictures."""
    report = _write_with_status(options.resolve_scout(scout, overrides), store, **settings)
    for sentence in report.missing:
        err.print(sentence)
    click.echo(report.page)


def write_report(scout: ScoutLike, store: Path, png: bool) -> None:
    """Write the scout's report and print its path, after a command that has changed the store."""
    report = _write_with_status(scout, store, png=png)
    for sentence in report.missing:
        if " are not compared: " in sentence:
            err.print(sentence)
    err.print(f"The report is {report.page}")


def _write_with_status(scout: ScoutLike, store: Path, **settings: Any) -> Any:
    def show_stage(text: str) -> None:
        status.update(Text(f"Writing the report: {text}"))
        if not err.is_terminal and text.startswith(SLOW_STAGES):
            err.print(f"Writing the report: {text}")

    with err.status("Writing the report") as status:
        report = cs.figures(scout, store, on_stage=show_stage, **settings)
    if report.export_error:
        err.print(
            "The page and its CSV files are whole, but pictures are missing: "
            f"{report.export_error}."
        )
    return report
