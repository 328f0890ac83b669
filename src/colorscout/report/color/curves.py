"""The color task's learning curves, by group of ops."""

from collections.abc import Iterator

import pandas as pd

from colorscout.formatting import format_count
from colorscout.report.figures.axes import build_scale
from colorscout.report.figures.curves import get_training_titles
lazy from colorscout.report.data import ReportData
lazy from colorscout.report.figures.curves import CURVE_CAPTION, draw_bayes_lines, draw_runs
lazy from colorscout.report.figures.style import Figure, Panels, escape_label

GROUPS = (  # of similar ops, which share a panel
    ("mix", "screen", "multiply"),
    ("lighten", "darken"),
    ("difference", "exclusion"),
    ("hsvmix",),
    ("hue-hsv", "sat-hsv", "value-hsv"),
)


def plot_by_round(report: ReportData) -> Iterator[Figure]:
    """Yield a figure for each round, of EEM against step for each group of ops."""
    for number, curves in report.curves.groupby("round") if len(report.curves) else ():
        titles = get_training_titles(report)
        data = _group_by_ops(curves, next(iter(titles)))
        groups = list(data["group"].unique())
        below = {"kl": report.measures["kl"], **titles}
        plot = Panels([*map(escape_label, groups), *["all ops"] * len(below)], 150)
        for panel, (_, rows) in enumerate(data.groupby("group", sort=False)):
            draw_runs(plot, report, rows, "step", ["eem"], panel)
            draw_bayes_lines(plot, report, panel, rows, "step")
        plot.update_axes(None, x={"title": "step"}, y={"title": "EEM", "rangemode": "tozero"})
        draw_runs(plot, report, data[data["group"] == "all ops"], "step", [*below], len(groups))
        for panel, title in enumerate(below.values(), start=len(groups)):
            plot.update_axes(panel, y={"title": title})
        plot.update_axes(len(groups), y=build_scale(data[data["group"] == "all ops"]["kl"]))
        yield Figure(
            f"curves-round-{number}",
            f"Round {number}, by group of ops",
            f"{CURVE_CAPTION} Hover for a group's own KL.",
            f"Line charts of EEM against step for {format_count(data['label'].nunique(), 'run')}, "
            f"in {len(groups)} groups of ops.",
            data,
            plot.build_figure(),
            is_filterable=True,
        )


def _group_by_ops(curves: pd.DataFrame, loss_column: str) -> pd.DataFrame:
    """Return a row for each evaluation step and each group, named after the run's own ops in it."""
    shared = ["label", "arm", "step", "lr", "train_loss", loss_column]
    parts = []
    for _, points in curves.groupby("task", sort=False):
        columns = map(str, points.dropna(axis="columns", how="all"))
        ops = [name.removeprefix("ceiling_") for name in columns if name.startswith("ceiling_")]
        groups = [[op for op in group if op in ops] for group in GROUPS]
        groups += [[op] for op in ops if not any(op in group for group in GROUPS)]
        for name, members in ({"all ops": ops} | {", ".join(g): g for g in groups if g}).items():
            means = {
                measure: points[[f"{measure}_{op}" for op in members]].mean(axis=1)
                for measure in ("eem", "kl", "ceiling")
            }
            parts.append(points[shared].assign(group=name, **means))
    return pd.concat(parts, ignore_index=True)
