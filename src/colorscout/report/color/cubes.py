"""Expected answers in the color cube, which is seen down its grey axis as a hexagon."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from colorscout.report.data import Pool
from colorscout.report.figures.style import GREY, Figure, Panels, escape_label, to_css_colors
from colorscout.tasks.color.colors import LEVEL_COUNT, project_cube

CORNERS = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])


def plot_by_op(pool: Pool) -> Iterator[Figure]:
    """Yield the figure of the best run's expected answers, with a panel for each op."""
    return _plot_cubes(pool, "expected_answers", "op", "cubes-by-op", "Answers in the color cube")


def plot_by_hue_gap(pool: Pool) -> Iterator[Figure]:
    """Yield the same figure for hsvmix, with a panel for each hue gap."""
    title = "hsvmix in the color cube, by hue gap"
    return _plot_cubes(pool, "expected_answers_by_hue_gap", "hue_gap", "cubes-by-hue-gap", title)


def _plot_cubes(pool: Pool, measurement: str, key: str, name: str, title: str) -> Iterator[Figure]:
    label, tables = next(iter(pool.analyses.items()))
    data = tables[measurement].dropna()
    if data.empty:
        return
    shift = _get_channels(data, "model") - _get_channels(data, "bayes")
    data = data.assign(run=label, grid_steps=(LEVEL_COUNT - 1) * np.linalg.norm(shift, axis=1))
    groups = data.groupby(key, sort=False)
    titles = [str(group) for group, _ in groups]
    plot = Panels(list(map(escape_label, titles)), 240, min_width=240, left=8, below=12, right=8)
    for panel_index, (_, panel) in enumerate(groups):
        _draw_panel(plot, panel, panel_index)
        hidden_axis = {"visible": False, "constrain": "domain"}
        square = {"range": [-1.07, 1.07], "scaleanchor": plot.get_axis_names(panel_index)[0]}
        plot.update_axes(
            panel_index, x=hidden_axis | {"range": [-0.95, 0.95]}, y=hidden_axis | square
        )

    distance = groups["grid_steps"].mean()
    yield Figure(
        name,
        title,
        f"Each dot is the mean color of the Bayes predictive for one context, in that color, and "
        f"its stub runs to the mean color of {label}, the best of the pooled runs. The two are "
        f"{data['grid_steps'].mean():.2f} grid steps apart on average, where a step is a fifth "
        f"of a channel: least for "
        f"{distance.idxmin()} ({distance.min():.2f}) and most for {distance.idxmax()} "
        f"({distance.max():.2f}). A panel has up to 90 contexts.",
        f"Hexagonal views of the color cube, for {', '.join(titles)}, with a colored dot and a "
        "short line for each context.",
        data,
        plot.build_figure(),
    )


def _draw_panel(plot: Panels, panel: pd.DataFrame, panel_index: int) -> None:
    x, y = project_cube(*CORNERS.T)
    corners = {"color": to_css_colors(CORNERS), "size": 6, "symbol": "square"}
    outline = {"mode": "lines+markers", "line": {"color": GREY, "width": 1}, "marker": corners}
    plot.add_trace(panel_index, x=x, y=y, **outline, hoverinfo="skip")
    plot.add_trace(
        panel_index,
        x=panel["bayes_x"],
        y=panel["bayes_y"],
        mode="markers",
        marker={
            "color": to_css_colors(_get_channels(panel, "bayes")),
            "size": 8,
            "line": {"color": GREY, "width": 0.5},
        },
        text=panel["context"],
        hoverinfo="text",
    )
    x, y = (
        panel[[f"bayes_{c}", f"model_{c}"]].assign(lift=np.nan).to_numpy().ravel() for c in "xy"
    )
    plot.add_trace(panel_index, x=x, y=y, mode="lines", line={"width": 1}, hoverinfo="skip")


def _get_channels(data: pd.DataFrame, predictor: str) -> np.ndarray:  # (n, 3)
    return data[[f"{predictor}_{channel}" for channel in "rgb"]].to_numpy(float)
