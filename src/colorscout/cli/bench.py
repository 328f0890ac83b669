"""`bench`."""

from typing import Any

import click

from colorscout.cli import options
from colorscout.cli.output import err, out, print_json, print_table
from colorscout.formatting import format_cost, format_duration
lazy from colorscout.launch.bench import run_benchmark
lazy from colorscout.model.runtime import Runtime


@click.command()
@click.option("--only", multiple=True, metavar="GLOB", help="Just the parts whose name matches.")
@click.option(
    "--rounds", type=click.IntRange(1), default=7, show_default=True, help="Timings of each side."
)
@options.runtime
@options.as_json
def bench(only: tuple[str, ...], rounds: int, as_json: bool, **settings: Any) -> None:
    """Time each part beside its plain baseline.

    The parts are reference-step, fast-step and predict; and proctor-step and loss-step, whose
    baselines are tuned steps without that loss. On a GPU, the first two are checked against the
    CPU, and priced.
    """
    report = run_benchmark(Runtime.from_options(**settings), only, rounds, err.print)
    if as_json:
        return print_json(report)
    out.print("{processor}, {threads} thread(s), {precision}\n".format(**report))
    print_table(
        ["part", "plain, ms", "tuned, ms", "ratio", "its range"],
        (
            [
                row["part"],
                *(f"{row[key]:,.2f}" for key in ("plain_ms", "tuned_ms")),
                f"{row['ratio']:.2f}×",
                f"{row['ratio_low']:.2f} to {row['ratio_high']:.2f}",
            ]
            for row in report["parts"]
        ),
    )
    for row in (row for row in report["parts"] if "error" in row):
        cost = row["run_dollars"]
        out.print(
            "\n{part}: its losses are the CPU's, to {error:.1%} of their fall. "
            "It has {tuned_kernels:,} kernels, and the plain step {plain_kernels:,}. "
            "A run's {steps:,} steps take ".format(**row)
            + format_duration(row["run_seconds"])
            + (f", which is {format_cost(cost)} at Modal's price." if cost else ".")
        )
