"""`lr-find`."""

import math
from pathlib import Path
from typing import Any

import click

import colorscout as cs
from colorscout.cli import options
from colorscout.cli.output import err, out, print_json, print_table
from colorscout.cli.remote import create_reviewer
from colorscout.cli.report import write_report
from colorscout.config.lr_finder import FinderSpec
from colorscout.formatting import format_lr_result
from colorscout.launch.lr_finder import DEFAULTS, Probe

BAR_WIDTH = 40


@click.command("lr-find")
@click.argument("scout")
@options.only
@options.overrides
@click.option(
    "--min", "low", default=DEFAULTS.min, show_default=True, metavar="LR", help="The lowest rate."
)
@click.option(
    "--max", "high", default=DEFAULTS.max, show_default=True, metavar="LR", help="The highest rate."
)
@click.option("--steps", default=DEFAULTS.steps, show_default=True, help="Of the first probes.")
@options.runtime
@options.compiled
@click.option("--modal", "on_modal", is_flag=True, help="Run on Modal, and wait for the answer.")
@options.gpu
@options.spending
@options.no_png
@options.store
@options.as_json
def lr_find(
    scout: str,
    only: tuple[str, ...],
    overrides: tuple[str, ...],
    low: float,
    high: float,
    steps: int,
    on_modal: bool,
    gpu: str | None,
    timeout: int | None,
    max_dollars: float | None,
    yes: bool,
    png: bool,
    store: Path,
    as_json: bool,
    **runtime: Any,
) -> None:
    """Suggest a peak learning rate for the first run of SCOUT, or of --only.

    The curve joins the scout's report. Exits with 1 if it supports no suggestion.
    """
    selected = options.load_selected_scout(scout, overrides, only)
    finder = FinderSpec.parse({"min": low, "max": high, "steps": steps}, "the LR finder")
    others = "; --only chooses another arm" if len({run.arm for run in selected.runs}) > 1 else ""
    err.print(f"Probing {selected.runs[0].label}{others}")
    if on_modal or gpu:
        explicit = {name: None if value == "auto" else value for name, value in runtime.items()}
        options.reject_conflicting_options("--modal", "a job chooses it for its GPU", **explicit)
        placement = options.parse_placement(gpu, timeout=timeout)
        result = cs.lr_find_on_modal(
            selected, store, finder, placement, max_dollars=max_dollars, review=create_reviewer(yes)
        )
    else:
        result = cs.lr_find(selected, store, finder, on_probe=_print_probe, **runtime)
    if as_json:
        print_json(result)
    else:
        _plot_probes(result["probes"])
    (err if as_json else out).print(f"\n{format_lr_result(result)}", soft_wrap=True)
    write_report(selected, store, png)
    if result["problem"]:
        raise SystemExit(1)


def _print_probe(steps: int, rate: float, kl: float) -> None:
    err.print(f"  {steps:,} steps at rate {rate:.3g}: {_format_kl(kl, 'KL ')}")


def _format_kl(kl: float, prefix: str = "") -> str:
    return f"{prefix}{kl:.3f}" if math.isfinite(kl) else "diverged"


def _plot_probes(probes: list[Probe]) -> None:
    top = max((probe["kl"] for probe in probes if math.isfinite(probe["kl"])), default=1)

    def render_bar(kl: float) -> str:
        return ("█" * round(BAR_WIDTH * kl / top) if kl <= top else "").ljust(BAR_WIDTH, "·")

    print_table(
        ["rate", "KL", ""],
        ([f"{p['lr']:.3g}", _format_kl(p["kl"]), render_bar(p["kl"])] for p in probes),
    )
