"""Linear probes: their scores by layer and position, and over training."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_position_axis
from colorscout.report.figures.style import GREY, Figure, Panels, escape_label

SCORES = {"op": "accuracy", "posterior": "r2", "belief": "r2"}  # by target
SCORE_TITLES = {"accuracy": "accuracy", "r2": "R²"}
CAPTIONS = {
    "op": "How often a linear probe on one hidden state names the true op. Bayes is given the same "
    "line up to that token, so no probe can beat it but by chance.",
    "posterior": "The share of the variance of Bayes's posterior, given the line up to that token, "
    "that a linear probe on one hidden state explains.",
}


def plot_probes_by_position(report: ReportData) -> Iterator[Figure]:
    """For each target of the color task, yield the figure of its probe by layer and position."""
    arms = dict(zip(report.runs["label"], report.runs["arm"], strict=True))
    for target, documents in report.inspections.probes.items():
        data = pd.DataFrame(
            {"label": label, "arm": arms[label]} | row
            for label, document in documents.items()
            for row in document["rows"]
        )
        if data.empty:
            continue
        score, groups = SCORES[target], data.groupby("arm", sort=False)
        plot = Panels([escape_label(arm) for arm, _ in groups], 240, min_width=480)
        for panel, (_, rows) in enumerate(groups):
            _draw_layers(plot, panel, rows, "position", score)
            if "bayes" in rows:
                bayes = rows.groupby("position")["bayes"].mean()
                line = {"color": GREY, "dash": "dot", "shape": "hvh"}
                plot.add_trace(panel, x=bayes.index, y=bayes, name="Bayes", mode="lines", line=line)
            plot.update_axes(panel, x=build_position_axis(report, rows["position"].max() + 1))
        yield Figure(
            "probe" if target == "op" else f"probe-{target}",
            f"Where the {'hidden op' if target == 'op' else target} can be read",
            f"{CAPTIONS[target]} Each probe is fitted on contexts of its own, and scored on the "
            f"{report.draw} draw. Lines are means over an arm's seeds. Layer 0 is the embedding.",
            f"For each arm, a line chart of each layer's {SCORE_TITLES[score]} against position.",
            data,
            plot.build_figure(),
        )


def plot_probes_over_training(report: ReportData) -> Iterator[Figure]:
    """For each target, yield the figure of its probe at each snapshot, by layer."""
    history = pd.DataFrame(report.inspections.probe_history)
    for target, data in history.groupby("target", sort=False) if len(history) else ():
        score, data = SCORES[str(target)], data.dropna(axis="columns", how="all")
        if "position" in data:
            data = data[data["position"] == data.groupby("label")["position"].transform("max")]
        runs = data[data["layer"] != "all"].groupby("label", sort=False)
        plot = Panels([escape_label(label) for label, _ in runs], 220, min_width=400)
        for panel, (_, rows) in enumerate(runs):
            _draw_layers(plot, panel, rows, "step", score)
            plot.update_axes(panel, x={"title": "step"})
        location = "at the query's =" if report.is_color_task else "over all positions"
        yield Figure(
            f"probe-{target}-over-training",
            f"When the {target} can first be read",
            f"A linear probe {location}, fitted anew to each snapshot, and scored on the "
            f"{report.draw} draw. Layer 0 is the embedding.",
            f"For each run, a line chart of each layer's {SCORE_TITLES[score]} against step.",
            data,
            plot.build_figure(),
        )


def _draw_layers(plot: Panels, panel: int, data: pd.DataFrame, x: str, score: str) -> None:
    last_layer = max(data["layer"].max(), 1)
    layers: Any = data.astype({score: float}).groupby("layer")
    for layer, rows in layers:
        means = rows.groupby(x)[score].mean()
        line = {"color": f"hsl({215 - 190 * layer / last_layer:.0f}, 70%, 48%)", "width": 1.5}
        style = {"mode": "lines+markers", "line": line, "marker": {"size": 4}}
        plot.add_trace(panel, x=means.index, y=means, name=f"layer {layer}", **style)
    plot.update_axes(panel, y={"title": SCORE_TITLES[score], "rangemode": "tozero"})
