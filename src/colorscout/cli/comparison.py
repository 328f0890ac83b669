"""`compare`."""

from contextlib import suppress
from pathlib import Path

import click

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import out, print_json, print_table
from colorscout.config.task import AnyTaskSpec
from colorscout.errors import UserError
from colorscout.report.comparisons import iter_comparison_tables


@click.command()
@click.argument("names", nargs=-1, metavar="FIRST SECOND")
@click.option("--contexts", type=options.IN_FILE, help="An .npz file, in place of the test draw.")
@click.option(
    "--answers", type=options.IN_FILE, multiple=True, help="An .npy file, in place of a run."
)
@options.task
@options.scored_on
@options.store
@options.as_json
def compare(
    names: tuple[str, ...],
    contexts: Path | None,
    answers: tuple[Path, ...],
    task: AnyTaskSpec | None,
    on: str | None,
    draw: str,
    store: Path,
    as_json: bool,
) -> None:
    """Compare two results: SECOND minus FIRST, with 95% intervals.

    Two runs, or two .npy files of answers with --contexts, are audited context by context. Two
    arms are compared over their seeds.
    """
    sides: list[str | Path] = [*names, *answers]
    if len(sides) != 2:
        raise UserError(f"compare takes two runs, arms or files of answers, not {len(sides)}")
    if (
        contexts
        and not task
        and (runs := [name for name in names if not name.lower().endswith(".npy")])
    ):
        with suppress(UserError, OSError):  # `compare` reports a wrong name
            task = cs.Store(store).find(runs[0]).get_runnable_spec().task
    comparison = cs.compare(
        sides[0], sides[1], store, options.load_contexts_file(contexts, task), on=on, draw=draw
    )
    if as_json:
        return print_json(comparison)
    for table in iter_comparison_tables(comparison):
        out.print(table.title, style="bold", end="\n\n")
        print_table(table.headings, table.cells)
        out.print(f"\n{table.caption}\n" if table.caption else "")
