"""The effect of a donor's embedding, against the same body with its original one."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from colorscout.formatting import format_count, format_interval
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_row_axis
from colorscout.report.figures.style import GREY, Figure, Panels, assign_colors, escape_label
from colorscout.scoring.statistics import estimate_paired_difference, get_verdict
from colorscout.scoring.types import MEASURE_TITLES


def plot_effects(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of each transplant's change in the scores, by family of donor."""
    if (data := report.transplants).empty:
        return
    titles = {measure: f"change in {title}" for measure, title in report.measures.items()}
    families, colors = pd.Index(data["family"].unique()), assign_colors(data["body"])
    # The runs of one body share a baseline, so a body is one observation.
    by_body = data.groupby(["family", "body"], sort=False)[list(titles)].mean()
    estimates = {
        m: [estimate_paired_difference(by_body[m][name].to_numpy()) for name in families]
        for m in titles
    }
    axis, margin, _ = build_row_axis(list(families))
    plot = Panels(["", ""], 70 * len(families), min_width=margin + 260, left=margin)
    for panel, (measure, title) in enumerate(titles.items()):
        for shift, body in zip(np.linspace(-0.28, 0.05, len(colors)), colors, strict=True):
            rows = data[data["body"] == body]
            plot.add_trace(
                panel,
                x=rows[measure],
                y=families.get_indexer(pd.Index(rows["family"])) + shift,
                name=f"body {body}",
                mode="markers",
                marker={"color": colors[body], "size": 8, "opacity": 0.8},
                text=rows["label"].map(escape_label),
                hovertemplate="%{text}: %{x:+.4f}<extra></extra>",
            )
        plot.add_trace(
            panel,
            x=[estimate["difference"] for estimate in estimates[measure]],
            y=np.arange(len(families)) + 0.24,
            error_x={
                "array": [
                    estimate["high"] - estimate["difference"] for estimate in estimates[measure]
                ]
            },
            name="mean, with 95% interval",
            mode="markers",
            marker={"symbol": "diamond", "size": 9},
            hovertemplate="%{x:+.4f}<extra></extra>",
        )
        x_axis = {"title": title, "zeroline": True, "zerolinecolor": GREY}
        plot.update_axes(panel, x=x_axis, y=axis | {"showgrid": False})
    sentences = [
        f"{name}: {MEASURE_TITLES[report.score]} {format_interval(score)}, {get_verdict(score)}; "
        f"KL {format_interval(kl)}, {get_verdict(kl)}."
        for name, score, kl in zip(families, *estimates.values(), strict=True)
    ]
    yield Figure(
        "transplants",
        "Transplants, by family of donor",
        " ".join(
            [
                "Each dot is a run that started from a donor's embedding, minus the run with the "
                f"same first blocks (its body) and no donor, on {report.where}.",
                *sentences,
            ]
        ),
        f"Dot plots of the change in {report.measure_names} for {format_count(len(data), 'run')}.",
        data,
        plot.build_figure(),
    )
