"""Scores during training: of every run, of each loss, and against wall time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from colorscout.formatting import format_count
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_log_axis, build_score_axis, describe_hidden_values
from colorscout.report.figures.style import (
    DASHES,
    Figure,
    Panels,
    escape_label,
    get_arm_colors,
    get_bayes_style,
)

MAX_LEGEND_RUNS = 12  # in a legend; past that, it names arms
CURVE_CAPTION = (
    "Curves are on part of the validation draw, with a line for each run and a dash style for "
    "each seed."
)


def get_training_titles(report: ReportData) -> dict[str, str]:
    """Return the axis titles of the task's loss and of the rate, by column of the curves."""
    if "task_loss" in report.curves:  # then `validation_loss` includes auxiliary losses
        return {"task_loss": "task's training loss (nats)", "lr": "learning rate"}
    return {"validation_loss": "validation loss (nats)", "lr": "learning rate"}


def plot_all_runs(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of every run's scores, loss and learning rate against step."""
    if (curves := report.curves).empty:
        return
    titles = report.measures | get_training_titles(report)
    data = curves[["label", "arm", "round", "step", report.bayes_score, "train_loss", *titles]]
    plot = Panels([""] * len(titles), 230, min_width=400)
    draw_runs(plot, report, data, "step", list(titles))
    draw_bayes_lines(plot, report, 0, data, "step")
    for panel, (column, title) in enumerate(titles.items()):
        plot.update_axes(
            panel, x={"title": "step"}, y={"title": title} | build_score_axis(report, data[column])
        )
    plot.update_axes(len(titles) - 1, y=build_log_axis(data["lr"]))
    yield Figure(
        "curves",
        "Learning curves of every run",
        f"{CURVE_CAPTION} The rate is the one logged at each "
        f"point.{describe_hidden_values(data['lr'])}",
        f"Line charts of {report.measure_names}, the task's loss and the rate against step, "
        f"for {format_count(data['label'].nunique(), 'run')}.",
        data,
        plot.build_figure(),
        is_filterable=True,
    )


def plot_losses(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of the task's loss and of each auxiliary loss, if there are any."""
    names = [c.removesuffix(".weight") for c in report.curves if str(c).endswith(".weight")]  # type: ignore[attr-defined]
    names = [name for name in names if name in report.curves]  # a hook may have a `weight` too
    names += ["proctor_penalty"] * ("proctor_penalty" in report.curves)
    if not names:
        return
    data = report.curves[["label", "arm", "step", *report.measures, "task_loss", *names]]
    plot = Panels(["the task's loss", *map(escape_label, names)], 170)
    draw_runs(plot, report, data, "step", ["task_loss", *names])
    plot.update_axes(None, x={"title": "step"})
    yield Figure(
        "losses",
        "Each loss",
        "The mean of each loss over the steps since the last point, before its weight is applied.",
        f"Line charts against step of the task's loss, and of {', '.join(names)}.",
        data,
        plot.build_figure(),
        is_filterable=True,
    )


def plot_against_time(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of every run's scores against wall time."""
    if report.curves.empty:
        return
    data = report.curves[["label", "arm", "round", "seconds", *report.measures, report.bayes_score]]
    plot = Panels(["", ""], 300, min_width=400)
    draw_runs(plot, report, data, "seconds", list(report.measures))
    draw_bayes_lines(plot, report, 0, data, "seconds")
    for panel, (column, title) in enumerate(report.measures.items()):
        time_axis = {"title": "wall time (s)", **build_log_axis(data["seconds"])}
        plot.update_axes(
            panel, x=time_axis, y={"title": title} | build_score_axis(report, data[column])
        )
    yield Figure(
        f"{report.score}-against-time",
        f"{report.measure_names} against wall time",
        f"{CURVE_CAPTION} Times include compiling and scoring, and a branch's include its trunk's.",
        f"Line charts of {report.measure_names} against wall time, with a line for each run.",
        data,
        plot.build_figure(),
        is_filterable=True,
    )


def draw_runs(
    plot: Panels, report: ReportData, data: pd.DataFrame, x: str, columns: list[str], first: int = 0
) -> None:
    """Draw each run's `columns` against `x`, in consecutive panels from `first`."""
    colors, has_run_legend = get_arm_colors(report), data["label"].nunique() <= MAX_LEGEND_RUNS
    seed_indices = report.runs.groupby("arm").cumcount().set_axis(report.runs["label"])
    values = {name: data[name].to_numpy(np.float32) for name in {x, "kl", *columns}}
    runs: Any = data.groupby(["label", "arm"], sort=False).indices
    for (label, arm), rows in runs.items():
        for panel, column in enumerate(columns, start=first):
            kl: dict[str, Any] = {"customdata": values["kl"][rows]} if column == "eem" else {}
            hover = "%{meta}<br>%{x:,.0f}: %{y:.4g}" + ", KL %{customdata:.3f}" * bool(kl)
            plot.add_trace(
                panel,
                x=values[x][rows],
                y=values[column][rows],
                name=escape_label(label if has_run_legend else arm),
                meta=escape_label(label),
                mode="lines" if len(rows) > 1 else "markers",
                line={
                    "color": colors[arm],
                    "dash": DASHES[seed_indices[label] % len(DASHES)],
                    "width": 1.6,
                },
                hovertemplate=hover + "<extra></extra>",
                **kl,
            )


def draw_bayes_lines(
    plot: Panels, report: ReportData, panel: int, data: pd.DataFrame, x: str
) -> None:
    """Draw a horizontal line at Bayes's score on each task of `data`."""
    for value in data[report.bayes_score].round(6).unique():
        plot.add_trace(
            panel, x=[data[x].min(), data[x].max()], y=[value] * 2, **get_bayes_style(report)
        )
