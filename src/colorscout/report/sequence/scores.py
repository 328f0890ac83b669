"""A sequence task's final scores: by position, and each evaluation."""

import html
from collections.abc import Iterator

import pandas as pd

lazy from colorscout.report.data import ReportData
lazy from colorscout.report.figures.axes import build_log_axis, describe_hidden_values
lazy from colorscout.report.figures.curves import draw_runs
lazy from colorscout.report.figures.style import (
    Figure,
    Panels,
    assign_colors,
    escape_label,
    get_bayes_style,
)
lazy from colorscout.report.figures.sweeps import (
    build_sweep_axis,
    escape_tick,
    find_sweeps,
    to_slug,
)

MAX_PLOTTED_EVALUATIONS = 8
MAX_LOSS_TASKS = 3  # with more, the losses hide one another, and only the CSV has them


def plot_by_position(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of each run's KL and loss at each scored position."""
    tables = [
        pd.DataFrame(scores["by_position"], dtype=float)
        .take(scores["scored_positions"])
        .reset_index(names="position")
        .assign(label=run.label, arm=arm)
        for arm, runs in report.arms.items()
        for run in runs
        if (scores := run.get_scores())
    ]
    if not tables:
        return
    data = pd.concat(tables, ignore_index=True)[
        ["label", "arm", "position", "kl", "loss", "bayes_loss"]
    ]
    by_task = dict(zip(report.done["task"], tables, strict=True))
    measures = ["kl", "loss"] if len(by_task) <= MAX_LOSS_TASKS else ["kl"]
    plot = Panels([""] * len(measures), 260, min_width=400, left=78)
    draw_runs(plot, report, data, "position", measures)
    if "loss" in measures:
        for table in by_task.values():
            style = get_bayes_style(report) | {"mode": "lines" if len(table) > 1 else "markers"}
            plot.add_trace(1, x=table["position"], y=table["bayes_loss"], **style)
        plot.update_axes(1, y={"title": "loss (nats)"})
    plot.update_axes(None, x={"title": "position"})
    plot.update_axes(0, y={"title": "KL (nats)"} | build_log_axis(data["kl"]))
    yield Figure(
        "by-position",
        "KL and loss by position" if "loss" in measures else "KL by position",
        f"One line for each run, on {report.where}. The token at position t is predicted from the "
        f"t tokens before it.{describe_hidden_values(data['kl'])}",
        "Line charts of KL, and of the loss beside Bayes's, against position.",
        data,
        plot.build_figure(),
        is_filterable=True,
    )


def plot_evaluations_by_setting(report: ReportData) -> Iterator[Figure]:
    """For each swept setting, yield a figure of KL on the training task and each evaluation."""
    if report.evaluations.empty or len(report.manifest.evaluations) > MAX_PLOTTED_EVALUATIONS:
        return
    settings = {row["arm"]: row["settings"] for row in report.arm_rows}
    trained = report.done.assign(evaluation=report.on or "the training task")
    scores = pd.concat([trained, report.evaluations])[["label", "arm", "evaluation", "kl"]]
    colors = assign_colors(scores["evaluation"])
    for key, series in find_sweeps(settings).items():
        x, axis = build_sweep_axis(
            key, {arm: settings[arm][key] for arms in series for arm in arms}
        )
        data = scores[scores["arm"].isin(x)].assign(**{key: lambda rows: rows["arm"].map(x)})  # noqa: B023
        plot = Panels([""], 320, left=78)
        for name, rows in data.groupby("evaluation", sort=False):
            style = {
                "name": escape_label(name),
                "mode": "lines+markers",
                "line": {"color": colors[name]},
            }
            for arms in series:
                means = rows[rows["arm"].isin(arms)].groupby(key)["kl"].mean()
                plot.add_trace(0, x=means.index.map(escape_tick), y=means, **style)
        plot.update_axes(0, x=axis, y={"title": "KL (nats)"} | build_log_axis(data["kl"]))
        yield Figure(
            f"evaluations-by-{to_slug(key)}",
            f"KL under each evaluation, against {html.unescape(axis['title'])}",
            "Each line is the KL from the Bayes predictive of one task, on that task's "
            f"{report.draw} draw, as the mean over an arm's seeds. The lower a line, the closer "
            "the model is to that predictive.",
            f"A line chart of KL against {key}, with a line for each evaluation.",
            data,
            plot.build_figure(),
        )
