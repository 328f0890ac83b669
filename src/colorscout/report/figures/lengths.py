"""The final scores against the length of training."""

from collections.abc import Iterator

import pandas as pd

from colorscout.config.criteria import parse_criterion
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_log_axis, build_scale, get_axis_title
from colorscout.report.figures.style import GREY, Figure, Panels, build_markers

MIN_LENGTH_COUNT = 3


def plot_against_length(report: ReportData) -> Iterator[Figure]:
    """Yield the figure of the final scores against the lines seen, if all have one task."""
    if not report.arms or report.done["task"].nunique() > 1:
        return
    runs = [run for arm_runs in report.arms.values() for run in arm_runs]
    data = report.done[["label", "arm", "steps", "lines", *report.measures]].assign(
        trunk=pd.Series([run.entry.settings.get("start.run") for run in runs])
    )
    if data["lines"].nunique() < MIN_LENGTH_COUNT:
        return
    plot = Panels(["", ""], 240, min_width=400)
    for panel, (measure, title) in enumerate(report.measures.items()):
        for _, branches in data.sort_values("lines").groupby("trunk"):
            line = {"mode": "lines", "line": {"color": GREY, "width": 1}, "hoverinfo": "skip"}
            plot.add_trace(panel, x=branches["lines"], y=branches[measure], **line)
        for arm, rows in data.groupby("arm", sort=False):
            markers = build_markers(report, str(arm), rows)
            plot.add_trace(panel, x=rows["lines"], y=rows[measure], **markers)
        x_axis = {"title": get_axis_title("lines"), **build_log_axis(data["lines"])}
        plot.update_axes(panel, x=x_axis | {"tickformat": "~s"}, y={"title": title})
    limits = _list_kl_limits(report)
    for limit in limits:
        line = {"mode": "lines", "line": {"color": GREY, "dash": "dash", "width": 1.5}}
        ends = [data["lines"].min(), data["lines"].max()]
        plot.add_trace(1, x=ends, y=[limit] * 2, name=f"the limit, KL {limit:g}", **line)
    plot.update_axes(1, y=build_scale(pd.Series([*data["kl"], *limits])))
    yield Figure(
        "final-against-length",
        f"Final {report.measure_names} against the length of training",
        f"One dot a run, on {report.where}."
        + " A line joins the branches of one trunk. A branch's length includes its trunk's, up to "
        "the branch." * bool(data["trunk"].notna().any()),
        f"Charts of {report.measure_names} against the lines seen, with a dot for each run.",
        data,
        plot.build_figure(),
    )


def _list_kl_limits(report: ReportData) -> list[float]:
    """Return the numbers that the scout's criteria compare KL with."""
    criteria = map(parse_criterion, report.manifest.criteria)
    return [c.limit for c in criteria if c.column == "kl" and isinstance(c.limit, float)]
