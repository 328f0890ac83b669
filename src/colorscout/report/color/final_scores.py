"""The final scores of every run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from colorscout.formatting import format_count, format_number
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_row_axis, build_scale
from colorscout.report.figures.style import (
    GREY,
    ORANGE,
    SCORES_ON_HOVER,
    Figure,
    Panels,
    escape_label,
    get_arm_colors,
)
from colorscout.tasks.color.thresholds import CALIBRATED_KL, PASS_MARGIN


def plot_final_scores(report: ReportData) -> Iterator[Figure]:
    """Yield the dot plot of each run's final EEM and KL, by arm."""
    if not report.arms:
        return
    measures = ["eem", "eem_se", "kl", "kl_se", "ceiling", "pass_line"]
    data = report.done[["label", "arm", "round", "seed", "steps", "task", *measures]]
    distinct = report.done.drop_duplicates("id")  # a run with several labels counts once
    run_count = format_count(len(distinct), "run")
    arms = data.groupby("arm", sort=False)[["ceiling", "pass_line"]].first()
    axis, margin, row_height = build_row_axis(list(arms.index))
    plot = Panels(["", ""], 16 + row_height * len(arms), min_width=margin + 260, left=margin)
    for panel, measure in enumerate(["eem", "kl"]):
        plot.add_trace(
            panel,
            x=data[measure],
            y=arms.index.get_indexer(pd.Index(data["arm"])),
            mode="markers",
            marker={
                "color": data["arm"].map(get_arm_colors(report)).tolist(),
                "size": 9,
                "opacity": 0.8,
            },
            text=data["label"].map(escape_label),
            customdata=data[["eem", "kl"]],
            hovertemplate=f"%{{text}}<br>{SCORES_ON_HOVER}",
        )
    # The lines step from arm to arm, as each task has a ceiling of its own.
    edges = (np.arange(len(arms))[:, None] + [-0.5, 0.5]).ravel()
    for name, values, color, dash, panel in [
        ("Bayes ceiling", arms["ceiling"], GREY, "dot", 0),
        ("pass line", arms["pass_line"], ORANGE, "dash", 0),
        (f"calibrated, KL {CALIBRATED_KL}", pd.Series(CALIBRATED_KL, arms.index), GREY, "dash", 1),
    ]:
        line = {"color": color, "dash": dash, "width": 1.5}
        plot.add_trace(panel, x=values.repeat(2), y=edges, name=name, mode="lines", line=line)
    plot.update_axes(None, y=axis)
    plot.update_axes(
        0, x={"title": "EEM", "autorangeoptions": {"include": arms["ceiling"].max() + 0.01}}
    )
    plot.update_axes(
        1, x={"title": "KL (nats)"} | build_scale(pd.Series([*data["kl"], CALIBRATED_KL]))
    )
    yield Figure(
        "final-scores",
        "Final EEM and KL",
        f"One dot for each finished run, on {report.where}. "
        f"Of {run_count}, {(distinct['eem'] >= distinct['pass_line']).sum()} "
        f"reached the pass line, which is {PASS_MARGIN} below the ceiling, and "
        f"{(distinct['kl'] <= CALIBRATED_KL).sum()} reached a KL of {CALIBRATED_KL}.",
        f"Dot plots by arm of {run_count}: EEM from {data['eem'].min():.3f} "
        f"to {data['eem'].max():.3f}, and KL from {format_number(data['kl'].min())} to "
        f"{format_number(data['kl'].max())}.",
        data,
        plot.build_figure(),
    )
