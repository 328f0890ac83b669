"""Each run's value of each criterion, beside the limit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from colorscout.config.criteria import CHANGE_COLUMNS, PROBE_COLUMN, REMOVAL_COLUMNS
from colorscout.formatting import format_count
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_row_axis, build_scale, get_axis_title
from colorscout.report.figures.style import BLUE, GREY, ORANGE, Figure, Panels, escape_label

MAX_RUN_ROWS = 16  # past that, a row is an arm
MARKERS = {
    True: {"name": "meets it", "marker": {"color": BLUE, "size": 9}},
    False: {"name": "misses it", "marker": {"color": ORANGE, "size": 9, "symbol": "x"}},
}


def plot_criteria(report: ReportData) -> Iterator[Figure]:
    """Yield the dot plot of the scout's own criteria, with a panel for each."""
    if not report.manifest.criteria or report.criteria.empty:
        return
    data = report.criteria.dropna(subset="is_met").astype({"value": float, "limit": float})
    if data.empty:
        return
    key = "label" if data["label"].nunique() <= MAX_RUN_ROWS else "arm"
    names = pd.Index(data[key].unique())
    axis, margin, row_height = build_row_axis(list(names))
    groups: Any = data.groupby("criterion", sort=False)
    plot = Panels(
        [escape_label(criterion) for criterion, _ in groups],
        16 + row_height * len(names),
        min_width=margin + 240,
        left=margin,
    )
    for panel, (criterion, rows) in enumerate(groups):
        rows = rows.assign(y=names.get_indexer(rows[key]))
        limits = rows.groupby("y")["limit"].first()
        plot.add_trace(
            panel,
            x=limits.repeat(2),
            y=(limits.index.to_numpy()[:, None] + [-0.5, 0.5]).ravel(),
            name="limit",
            mode="lines",
            line={"color": GREY, "dash": "dash", "width": 1.5},
        )
        for is_met, runs in rows.groupby("is_met"):
            plot.add_trace(
                panel,
                x=runs["value"],
                y=runs["y"],
                mode="markers",
                text=runs["label"].map(escape_label),
                customdata=runs["kl"],
                hovertemplate="%{text}: %{x:.4g}, at KL %{customdata:.3g}<extra></extra>",
                **MARKERS[is_met],
            )
        scale = _build_padded_scale(pd.concat([rows["value"], rows["limit"]]))
        plot.update_axes(panel, x={"title": get_axis_title(criterion.column)} | scale, y=axis)
    yield Figure(
        "criteria",
        "Each run against the criteria",
        f"One mark for each seed, on {report.where}. "
        + " ".join(dict.fromkeys(_describe_column(report, c.column) for c, _ in groups)).strip(),
        f"Dot plots of {format_count(data['label'].nunique(), 'run')}, with a panel and a dashed "
        "limit for each criterion.",
        data.astype({"criterion": str}),
        plot.build_figure(),
    )


def _build_padded_scale(values: pd.Series) -> dict[str, Any]:
    """Plotly pads a range for markers but not for lines, which would put a limit on the edge."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(), finite.max()
    margin = 0.06 * (high - low) or 0.1 * abs(high) or 1
    linear = {"range": [low - margin, high + margin], "tickformat": "~g", "nticks": 5}
    return build_scale(values, has_zero=False) or linear


def _describe_column(report: ReportData, column: str) -> str:
    if column in CHANGE_COLUMNS:
        return f"A change is against the run of {report.manifest.baseline} with the same seed."
    if column in REMOVAL_COLUMNS:
        return "The table of the removal, under Evaluations, defines its measures."
    if column == PROBE_COLUMN:
        return f"{column} is the R² of a linear probe from the last layer to Bayes's belief."
    if column == "gap":
        return "The gap is the ceiling minus EEM."
    is_glob = bool(set(column) & set("*?["))
    return "A pattern stands for the worst of the evaluations that it matches." * is_glob
