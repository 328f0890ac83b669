"""`prune`."""

from pathlib import Path

import click

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import err, print_json, print_table
from colorscout.formatting import format_count


@click.command()
@click.option("--delete", is_flag=True, help="Delete the runs. Without it, they are only listed.")
@options.store
@options.as_json
def prune(delete: bool, store: Path, as_json: bool) -> None:
    """List the stored runs that no scout refers to any longer, with their sizes.

    A run is superseded when its scout is edited and run again. The trunks and donors of the
    remaining runs are kept.
    """
    rows = cs.prune(store, delete=delete)
    if as_json:
        return print_json(rows)
    if not rows:
        return err.print(f"The store {store} has no superseded run.")
    print_table(
        ["id", "state", "step", "size"],
        ([row["id"], row["state"], f"{row['step']:,}", _format_size(row["bytes"])] for row in rows),
    )
    affected = [row for row in rows if row["deleted"] or not delete]
    total = (
        f"{format_count(len(affected), 'run')}, {_format_size(sum(r['bytes'] for r in affected))}"
    )
    err.print(f"\nDeleted {total}." if delete else f"\n{total}. `--delete` deletes them.")
    if len(affected) < len(rows):
        err.print(
            f"Kept {format_count(len(rows) - len(affected), 'run')} that another process is using."
        )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.2f} MB"
