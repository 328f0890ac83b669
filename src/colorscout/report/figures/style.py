"""What all figures share: their record, their themes, and a layout that fits any width."""

import copy
import html
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from colorscout.report.data import ReportData
from colorscout.scoring.types import MEASURE_TITLES

WIDTH = 1040  # pixels
# Mid tones, which show on white and on black. Traces with no color take the theme's ink.
BLUE, ORANGE, GREY = "#3b7dd8", "#e8790c", "#8b929c"
PALETTE = (
    *(BLUE, ORANGE, "#1a9e77", "#d6455d", "#9467d6", "#17b0c8", "#b39b00", "#e377c2", "#96654e"),
    *("#6fae2f", "#5661c9", "#c2459a", "#4f8a8b", "#f0a58f", "#8fb4e8", "#7a7a33"),
)
DASHES = ("solid", "dash", "dashdot", "longdash", "dot", "longdashdot")
SCORES_ON_HOVER = "EEM %{customdata[0]:.3f}, KL %{customdata[1]:.3f}<extra></extra>"
CHARACTER_WIDTH, LEGEND_ROW, LEGEND_MARK = 7.2, 20, 52  # pixels


@dataclass(frozen=True)
class Figure:
    """A plot, with its texts and the data for its CSV file."""

    name: str
    title: str
    caption: str
    alt: str
    data: pd.DataFrame
    plot: go.Figure
    is_filterable: bool = False  # its traces are runs, with their labels as `meta`


class Panels:
    """A row of panels that wraps. Each has axes of its own, so that it stands at any width.

    Traces and axes are plain dicts, as plotly's own objects take longer to check than to draw.
    """

    def __init__(
        self,
        titles: Sequence[str],
        height: int,  # of a panel's plotting area
        min_width: int = 300,  # the narrowest that a panel may be, with its labels
        left: int = 62,  # the room for its labels, on each side
        below: int = 52,
        right: int = 14,
        column_counts: Sequence[int] = (),  # the only ones allowed, if panels go in groups
        min_page_width: int = 0,  # below which the page scrolls the figure, and does not shrink it
    ) -> None:
        self.traces: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {"template": {}, "annotations": [], "shapes": []}
        above = 26 if any(titles) else 10
        self.grid: dict[str, Any] = {"count": len(titles), "height": height, "min_width": min_width}
        self.grid |= {"left": left, "right": right, "above": above, "below": below}
        self.grid |= {"column_counts": list(column_counts), "min_page_width": min_page_width}
        for panel, title in enumerate(titles):
            x, y = self.get_axis_names(panel)
            self.update_axes(panel, x={"anchor": y}, y={"anchor": x})
            anchor = {
                "xref": f"{x} domain",
                "yref": f"{y} domain",
                "x": 0.5,
                "y": 1,
                "yanchor": "bottom",
            }
            if title:
                self.layout["annotations"].append(
                    {"text": title, "showarrow": False, "font": {"size": 14}, **anchor}
                )

    @staticmethod
    def get_axis_names(panel: int) -> tuple[str, str]:
        """Return plotly's names for the x and y axes of `panel`."""
        return f"x{panel + 1 if panel else ''}", f"y{panel + 1 if panel else ''}"

    def add_trace(self, panel: int, **trace: Any) -> None:
        """Add a plotly trace, by default a scatter, to `panel`."""
        x, y = self.get_axis_names(panel)
        plain = {
            k: v.to_numpy() if isinstance(v, pd.Series | pd.Index | pd.DataFrame) else v
            for k, v in trace.items()
        }
        self.traces.append({"type": "scatter", **plain, "xaxis": x, "yaxis": y})

    def update_axes(
        self, panel: int | None, x: dict[str, Any] | None = None, y: dict[str, Any] | None = None
    ) -> None:
        """Set options of the axes of one `panel`, or with None, of all."""
        for item in range(self.grid["count"]) if panel is None else [panel]:
            for ref, options in zip(self.get_axis_names(item), (x or {}, y or {}), strict=True):
                titled = options | (
                    {"title": {"text": options["title"]}} if "title" in options else {}
                )
                self.layout.setdefault(f"{ref[0]}axis{ref[1:]}", {}).update(titled)

    def build_figure(self) -> go.Figure:
        """Return the plotly figure. Traces with one name share a legend entry."""
        names = dict[str, None]()
        for trace in self.traces:
            name = trace.get("name")
            trace |= {"legendgroup": name, "showlegend": bool(name) and name not in names}
            names |= {name: None} if name else {}
        lengths = [len(html.unescape(name)) for name in names]
        layout = self.layout | {"showlegend": bool(names), "meta": self.grid | {"legend": lengths}}
        return go.Figure(
            {"data": self.traces, "layout": resize_layout(layout, WIDTH)}, _validate=False
        )


def resize_layout(layout: dict[str, Any], width: int) -> dict[str, Any]:
    """Return `layout` with as many columns of panels as fit `width`, under the whole legend."""
    layout = copy.deepcopy(layout)
    grid = layout["meta"]
    rows = math.ceil(grid["count"] / max(1, width // grid["min_width"]))
    columns = math.ceil(grid["count"] / rows)
    if counts := grid["column_counts"]:
        fitting = (n for n in counts if n <= min(width // grid["min_width"], grid["count"]))
        columns = max(fitting, default=counts[0])
        rows = math.ceil(grid["count"] / columns)
    entry = min(width - 10, LEGEND_MARK + CHARACTER_WIDTH * max(grid["legend"], default=0))
    is_one_row = (
        sum(LEGEND_MARK + CHARACTER_WIDTH * length for length in grid["legend"]) < width - 10
    )
    legend_rows = math.ceil(len(grid["legend"]) / (99 if is_one_row else (width - 10) // entry))
    top = 4 + LEGEND_ROW * legend_rows + 8 * bool(legend_rows)
    pitch = grid["above"] + grid["height"] + grid["below"]
    height, span = rows * pitch, width / columns
    for panel in range(grid["count"]):
        (row, column), (x, y) = divmod(panel, columns), Panels.get_axis_names(panel)
        across = [column * span + grid["left"], (column + 1) * span - grid["right"]]
        upper = height - row * pitch - grid["above"]
        layout[f"xaxis{x[1:]}"]["domain"] = [edge / width for edge in across]
        layout[f"yaxis{y[1:]}"]["domain"] = [(upper - grid["height"]) / height, upper / height]
    legend = {"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"}
    legend |= {"itemclick": False, "itemdoubleclick": False}  # the page has one filter
    return layout | {
        "height": top + height,
        "margin": {"l": 0, "r": 0, "t": top, "b": 0, "autoexpand": False},
        "legend": legend | {"tracegroupgap": 0, "maxheight": top + 200, "bgcolor": "rgba(0,0,0,0)"},
    }


def _create_theme(text_color: str, background: str, grid: str) -> dict[str, Any]:
    axis = {"gridcolor": grid, "linecolor": GREY, "tickcolor": GREY, "zeroline": False}
    axis |= {"showline": True, "ticks": "outside", "ticklen": 4, "tickfont": {"size": 12}}
    axis |= {"title": {"standoff": 6, "font": {"size": 13}}}
    return {
        "layout": {
            "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": text_color},
            "paper_bgcolor": background,
            "plot_bgcolor": background,
            "colorway": [text_color],
            "xaxis": axis,
            "yaxis": axis,
            "hovermode": "closest",
            "hoverlabel": {"namelength": -1},
        },
        "data": {"heatmap": [{"textfont": {"color": text_color, "size": 11}}]},
    }


THEMES = {
    "light": _create_theme("#1d2228", "#ffffff", "#eceef1"),
    "dark": _create_theme("#e3e6ea", "#14171b", "#282d34"),
}


def get_max_row(data: pd.DataFrame, by: pd.Series) -> dict[Any, Any]:
    """Return the row of `data` at which `by` is largest."""
    return data.loc[[by.idxmax()]].to_dict("records")[0]


def escape_label(text: object) -> str:
    """Return `text` with the markup that plotly reads in labels escaped."""
    return html.escape(str(text), quote=False).replace("%{", "&#37;{").replace("$", "&#36;")


def assign_colors(names: Iterable[Any]) -> dict[Any, str]:
    """Return a color of the palette for each distinct name."""
    return dict(zip(dict.fromkeys(names), itertools.cycle(PALETTE)))


def get_arm_colors(data: ReportData) -> dict[str, str]:
    """Return the color that each arm has throughout a report."""
    return assign_colors(data.arm_names)


def get_bayes_style(report: ReportData) -> dict[str, Any]:
    """Return the name and the style of a line at Bayes's score."""
    name = "Bayes ceiling" if report.is_color_task else "Bayes"
    return {"name": name, "mode": "lines", "line": {"color": GREY, "dash": "dot"}}


def build_markers(report: ReportData, arm: str, runs: pd.DataFrame) -> dict[str, Any]:
    """Return the style of one dot for each of an arm's `runs`, with its scores on hover."""
    scores = f"{MEASURE_TITLES[report.score]} %{{customdata[0]:.3f}}, KL %{{customdata[1]:.3g}}"
    return {
        "name": escape_label(arm),
        "mode": "markers",
        "marker": {"color": get_arm_colors(report)[arm], "size": 8, "opacity": 0.8},
        "text": runs["label"].map(escape_label),
        "customdata": runs[list(report.measures)],
        "hovertemplate": f"%{{text}}<br>{scores}<extra></extra>",
    }


def to_css_colors(colors: np.ndarray) -> list[str]:
    """Return (n, 3) RGB `colors` from 0 to 1 as hexadecimal strings."""
    return ["#{:02x}{:02x}{:02x}".format(*rgb) for rgb in np.rint(255 * colors).astype(int)]
