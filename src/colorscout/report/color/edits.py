"""What an edit does to each op."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_log_axis
from colorscout.report.figures.style import Figure, Panels, assign_colors, escape_label
from colorscout.report.figures.sweeps import iter_swept_evaluations

MAX_RUN_PANELS = 12


def plot_by_dose(report: ReportData) -> Iterator[Figure]:
    """Yield a figure of each op's scores against each swept option of an edit."""
    for name, key, data, axis in iter_swept_evaluations(report):
        if key.startswith("edit."):
            data = data[data["op"] != "all"]
            yield Figure(
                f"ops-by-{name}",
                f"What the edit does to each op, by {key.removeprefix('edit.')}",
                f"Each line is one op of one run, on the {report.draw} draw.",
                f"For each run, line charts of each op's EEM and KL against {key}.",
                data,
                _plot_by_op(report, data, key, axis).build_figure(),
            )


def describe_other_removals(report: ReportData) -> str:
    """Return a sentence for each group of runs whose removal is not along the first axis."""
    return "".join(
        f" For {glob}, the edit is the evaluation {name} instead, at dose 1, and no fall is "
        "subtracted."
        for glob, name in report.manifest.removal_by
    )


def plot_removal(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of each op's scores as the first axis is projected out."""
    if not report.inspections.removals:
        return
    arms = dict(zip(report.runs["label"], report.runs["arm"], strict=True))
    rows = [
        {"label": label, "arm": arms[label]} | row
        for label, r in report.inspections.removals.items()
        for row in r["by_dose"]
    ]
    data = pd.DataFrame(rows)
    axis = {"title": "dose", "tickvals": [0, 0.5, 1]}
    yield Figure(
        "removal-by-dose",
        "Each op, as the first axis is projected out",
        "The dose is the share of that axis that is taken out of every hidden state. Each line is "
        f"one op of one run. Only {report.manifest.removal} should move."
        + describe_other_removals(report),
        "For each run, line charts of each op's EEM and KL against the dose.",
        data,
        _plot_by_op(report, data, "dose", axis).build_figure(),
    )


def _plot_by_op(report: ReportData, data: pd.DataFrame, key: str, axis: dict[str, Any]) -> Panels:
    """Return a pair of panels for each run, or with many runs for each arm, all on one scale."""
    by = "label" if data["label"].nunique() <= MAX_RUN_PANELS else "arm"
    names, colors, measures = list(data[by].unique()), assign_colors(data["op"]), report.measures
    titles = [escape_label(name) for name in names for _ in measures]
    plot = Panels(titles, 150, min_width=160, left=52, column_counts=(2, 4))
    scales = {"eem": {"range": [0, 1.05 * data["eem"].max()]}, "kl": build_log_axis(data["kl"])}
    lines: Any = data.sort_values(key, kind="stable").groupby(["label", "op"], sort=False)
    for (label, op), rows in lines:
        first_panel = len(measures) * names.index(rows[by].iloc[0])
        for panel, (measure, title) in enumerate(measures.items(), start=first_panel):
            plot.add_trace(
                panel,
                x=rows[key],
                y=rows[measure],
                name=escape_label(op),
                hovertext=escape_label(label),
                mode="lines+markers",
                line={"color": colors[op], "width": 1.5},
                marker={"size": 4},
            )
            plot.update_axes(panel, x=axis, y={"title": title} | scales[measure])
    return plot
