"""`schedule`: a dopesheet's columns, stretched to a run."""

import click
import numpy as np

from colorscout.cli import options
from colorscout.cli.output import print_json
from colorscout.config.dopesheet import Floats
from colorscout.config.dopesheet_csv import load_dopesheet
from colorscout.config.recipe import MAX_STEPS

WIDTH, HEIGHT = 64, 8
EIGHTHS = " ▁▂▃▄▅▆▇█"


@click.command()
@click.argument("sheet")
@click.option(
    "--steps", type=click.IntRange(1, MAX_STEPS), help="The run's length.  [default: the sheet's]"
)
@click.option("--warmup", type=click.IntRange(0), help="Move the first peak of lr to this step.")
@options.as_json
def schedule(sheet: str, steps: int | None, warmup: int | None, as_json: bool) -> None:
    """Plot a dopesheet, or list its value at every step.

    SHEET is a CSV file, or a shipped sheet such as cosine.
    """
    dopesheet = load_dopesheet(sheet)
    steps = steps or min(max(dopesheet.length, 1), MAX_STEPS)
    values = dopesheet.values(steps, warmup)
    if as_json:
        return print_json({name: column.tolist() for name, column in values.items()})
    for name, column in dopesheet.scale_to_steps(steps, warmup).items():
        keys = ", ".join(f"{step:,.0f}: {value:g}" for step, value in column.keys)
        click.echo(
            f"{name} ({column.space}, {column.timing})\n{_plot_values(values[name])}\nkeys  "
            f"{keys}\n"
        )


def _plot_values(values: Floats) -> str:
    low, high = min(values.min(), 0), max(values.max(), 0)
    shown = values[np.linspace(0, len(values) - 1, WIDTH).round().astype(int)]
    eighths = np.ceil(8 * HEIGHT * (shown - low) / ((high - low) or 1)).astype(int)
    labels = {HEIGHT - 1: f"{high:.3g}", 0: f"{low:.3g}"}
    rows = [
        f"{labels.get(row, ''):>8} │" + "".join(EIGHTHS[n] for n in (eighths - 8 * row).clip(0, 8))
        for row in reversed(range(HEIGHT))
    ]
    return "\n".join([*rows, f"{'step':>8}  0{len(values) - 1:>{WIDTH - 1},}"])
