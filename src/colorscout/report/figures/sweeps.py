"""Scores against whatever was swept: a setting of the runs, or one of the evaluations."""

import html
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from colorscout.config.base import Settings, flatten_table
from colorscout.evaluation.tables import find_varying_keys
from colorscout.formatting import format_setting
from colorscout.plain_data import is_number
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_scale, build_score_axis, get_axis_title
from colorscout.report.figures.style import (
    GREY,
    Figure,
    Panels,
    build_markers,
    escape_label,
    get_arm_colors,
    get_bayes_style,
)


def plot_by_setting(report: ReportData) -> Iterator[Figure]:
    """Yield a figure of the final scores against each setting that the arms sweep."""
    settings = {
        row["arm"]: {k: v for k, v in row["settings"].items() if not k.startswith("evaluation.")}
        for row in report.arm_rows
    }
    for key, series in find_sweeps(settings).items():
        values = {arm: settings[arm][key] for arms in series for arm in arms}
        if len(series) == 1 and len(values) < 3 and not is_number(next(iter(values.values()))):
            continue  # two named things are a comparison, which the table of arms has made
        x, axis = build_sweep_axis(key, values)
        runs = report.done[report.done["arm"].isin(values)]
        data = runs[["label", "id", "arm", *report.measures, report.bayes_score]].assign(
            **{key: runs["arm"].map(x)}
        )
        plot = Panels(["", ""], 240, min_width=400)
        for panel, (measure, title) in enumerate(report.measures.items()):
            for arms in series:
                distinct = data[data["arm"].isin(arms)].drop_duplicates("id")
                means = distinct.groupby(key)[[measure, report.bayes_score]].mean()
                line_options = {
                    "x": means.index.map(escape_tick),
                    "mode": "lines",
                    "hoverinfo": "skip",
                }
                plot.add_trace(
                    panel, y=means[measure], line={"color": GREY, "width": 1}, **line_options
                )
                if measure == report.score:
                    plot.add_trace(
                        panel, y=means[report.bayes_score], **line_options | get_bayes_style(report)
                    )
            for arm, rows in data.groupby("arm", sort=False):
                plot.add_trace(
                    panel,
                    x=rows[key].map(escape_tick),
                    y=rows[measure],
                    **build_markers(report, str(arm), rows),
                )
            plot.update_axes(
                panel,
                x=axis,
                y={"title": title}
                | (build_scale(data["kl"], has_zero=False) if measure == "kl" else {}),
            )
        yield Figure(
            f"sweep-{to_slug(key)}",
            f"{report.measure_names} against {html.unescape(axis['title'])}",
            f"One dot a run, on {report.where}. A line joins the means of arms that differ "
            f"only in {key}.",
            f"Charts of {report.measure_names} against {key}, with a dot for each run.",
            data,
            plot.build_figure(),
        )


def plot_by_evaluation(report: ReportData) -> Iterator[Figure]:
    """Yield a figure of the final scores against each number that the evaluations sweep."""
    for name, key, data, axis in iter_swept_evaluations(report):
        data = data[data["op"] == "all"].drop(columns="op")
        plot = Panels(["", ""], 260, min_width=400)
        for panel, (measure, title) in enumerate(report.measures.items()):
            for arm, rows in data.groupby("arm", sort=False):
                mean = rows.groupby(key)[[measure, report.bayes_score]].mean()
                color = get_arm_colors(report)[str(arm)]
                line_options = {"x": mean.index, "mode": "lines", "hoverinfo": "skip"}
                plot.add_trace(
                    panel, x=rows[key], y=rows[measure], **build_markers(report, str(arm), rows)
                )
                plot.add_trace(
                    panel,
                    y=mean[measure],
                    name=escape_label(arm),
                    line={"color": color},
                    **line_options,
                )
                if measure == report.score:
                    plot.add_trace(
                        panel, y=mean[report.bayes_score], **line_options | get_bayes_style(report)
                    )
            plot.update_axes(
                panel, x=axis, y={"title": title} | build_score_axis(report, data[measure])
            )
        yield Figure(
            f"evaluation-{name}",
            f"The same models, by {html.unescape(axis['title'])}",
            f"One dot a run, on the {report.draw} draw, and a line through each arm's means. Bayes "
            f"is scored on the same contexts; its KL is 0.",
            f"Line charts of {report.measure_names} against the evaluation's {key}.",
            data,
            plot.build_figure(),
        )


def iter_swept_evaluations(
    report: ReportData,
) -> Iterator[tuple[str, str, pd.DataFrame, dict[str, Any]]]:
    """For evaluations that differ in one number, yield a name, that key, their rows and an axis."""
    if report.evaluations.empty:
        return
    scored_names = set(report.evaluations["evaluation"])
    settings = {
        n: flatten_table(e.to_data())
        for n, e in report.manifest.evaluations.items()
        if n in scored_names
    }
    for key, series in find_sweeps(settings).items():
        for number, names in enumerate(series, start=1):
            if all(is_number(settings[name][key]) for name in names):
                x, axis = build_sweep_axis(key, {name: settings[name][key] for name in names})
                data = report.evaluations[report.evaluations["evaluation"].isin(names)]
                suffix = f"-{number}" * (number > 1)
                yield (
                    to_slug(key) + suffix,
                    key,
                    data.assign(**{key: data["evaluation"].map(x)}),
                    axis,
                )


def find_sweeps(settings: dict[str, Settings]) -> dict[str, list[list[str]]]:
    """Return, for each key, the lists of names whose `settings` differ in that key alone."""
    sweeps = {}
    for key in find_varying_keys(settings.values()):
        groups = defaultdict(list)
        for name, values in settings.items():
            if values.get(key) is not None:
                other_settings = {k: v for k, v in values.items() if k != key and v is not None}
                groups[json.dumps(other_settings, sort_keys=True)].append(name)
        series = [n for n in groups.values() if len({str(settings[name][key]) for name in n}) > 1]
        if series:
            sweeps[key] = series
    return sweeps


def build_sweep_axis(key: str, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return each name's x value, and the axis; a log axis if they span a factor of eight."""
    axis: dict[str, Any] = {"title": get_axis_title(key)}
    if not all(map(is_number, values.values())):
        return {name: format_setting(v) for name, v in values.items()}, axis | {"type": "category"}
    ticks = sorted(set(values.values()))
    if 0 < 8 * ticks[0] <= ticks[-1] and not key.endswith(("examples", "step")):
        axis["type"] = "log"
    max_tick_count = 8 if max(len(f"{tick:g}") for tick in ticks) < 3 else 5
    if len(ticks) > max_tick_count and "type" not in axis:
        return values, axis  # plotly's own ticks are evenly spaced
    ticks = ticks[:: math.ceil(len(ticks) / max_tick_count)]
    return values, axis | {"tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


def escape_tick(value: Any) -> Any:
    """Return a tick value, escaped if it is text."""
    return escape_label(value) if isinstance(value, str) else value


def to_slug(key: str) -> str:
    """Return `key` as part of a file name."""
    return re.sub(r"[^\w-]+", "-", key)[:100]
