"""Heat maps of the inside of a model: attention patterns, patching and head ablations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_position_axis
from colorscout.report.figures.style import WIDTH, Figure, Panels, escape_label

MAX_ATTENTION_RUNS, MAX_ATTENTION_PANELS = 4, 64
# Translucent, so that they show in both themes.
RISING_SCALE = [[0, "rgba(232,121,12,0.03)"], [1, "rgba(232,121,12,0.95)"]]
SIGNED_SCALE = [
    [0, "rgba(59,125,216,0.95)"],
    [0.499, "rgba(59,125,216,0.03)"],
    [0.5, RISING_SCALE[0][1]],
    [1, RISING_SCALE[1][1]],
]
PLAIN_AXIS = {"showgrid": False, "showline": False, "ticks": ""}


def plot_attention(report: ReportData) -> Iterator[Figure]:
    """For each selected run, yield the figure of each head's mean attention pattern."""
    documents = list(report.inspections.by_kind["attention"].items())[:MAX_ATTENTION_RUNS]
    for number, (label, document) in enumerate(documents, start=1):
        patterns = [np.array(block, dtype=float) for block in document["patterns"]]
        heads = [(layer, head) for layer, p in enumerate(patterns, 1) for head in range(len(p))]
        length, shown = patterns[0].shape[-1], heads[:MAX_ATTENTION_PANELS]
        titles = [f"layer {layer}, head {head}" for layer, head in shown]
        plot = Panels(titles, 190, min_width=250, left=34, below=30)
        axis = (
            build_position_axis(report, length)
            | PLAIN_AXIS
            | {"title": "", "tickfont": {"size": 9}}
        )
        for panel, (layer, head) in enumerate(shown):
            hover = "query %{y}, key %{x}: %{z:.3f}<extra></extra>"
            style = {"zmin": 0, "zmax": 1, "colorscale": RISING_SCALE, "showscale": False}
            plot.add_trace(
                panel, type="heatmap", z=patterns[layer - 1][head], hovertemplate=hover, **style
            )
        plot.update_axes(None, x=axis, y=axis | {"autorange": "reversed"})
        rows = [
            (layer, head, query, key, patterns[layer - 1][head, query, key])
            for layer, head in heads
            for query in range(length)
            for key in range(query + 1)
        ]
        yield Figure(
            f"attention-{number}",
            f"Attention patterns of {label}",
            f"Each row is a query and each column a key, over the first {length} positions. The "
            f"shade goes from a weight of 0 to 1, as the mean over {document['contexts']:,} "
            f"contexts of the {report.draw} draw. Layer 1 is the first block.",
            f"A heat map of the mean attention pattern for each of {len(shown)} heads.",
            pd.DataFrame(rows, columns=["layer", "head", "query", "key", "weight"]),
            plot.build_figure(),
        )


def plot_patching(report: ReportData) -> Iterator[Figure]:
    """Yield the heat maps of the effect of patching each layer's state at each position."""
    if (data := _collect_rows(report, "patching")).empty:
        return
    plot = _draw_by_layer(data, "position", "effect", min_width=640)
    for panel, (_, rows) in enumerate(data.groupby("label", sort=False)):
        plot.update_axes(panel, x=build_position_axis(report, rows["position"].max() + 1))
    source = (
        "the same operands, whose answers follow another op"
        if report.is_color_task
        else "an independent sequence"
    )
    yield Figure(
        "patching",
        "Which hidden states decide the answer",
        f"One state at a time is taken from a run on {source}. A cell is the share of the way, in "
        "total variation, that the model's answers move to those of that run, over "
        f"{data['contexts'].max():,} pairs. Layer 0 is the embedding.",
        "For each run, a heat map of the effect of patching, by layer and position.",
        data,
        plot.build_figure(),
    )


def plot_head_ablations(report: ReportData) -> Iterator[Figure]:
    """Yield the heat maps of the rise in KL when each head is zeroed."""
    if (data := _collect_rows(report, "heads")).empty:
        return
    plot = _draw_by_layer(data, "head", "kl_change", min_width=420)
    plot.update_axes(None, x={"title": "head", "dtick": 1})
    yield Figure(
        "head-ablations",
        "What each head is needed for",
        "A cell is the rise in KL, in nats, when the output of that head alone is zeroed, on "
        f"{data['contexts'].max():,} contexts of the {report.draw} draw. "
        "Layer 1 is the first block.",
        "For each run, a heat map of the rise in KL, by layer and head.",
        data,
        plot.build_figure(),
    )


def _collect_rows(report: ReportData, kind: str) -> pd.DataFrame:
    return pd.DataFrame(
        {"label": label, "contexts": document["contexts"]} | row
        for label, document in report.inspections.by_kind[kind].items()
        for row in document["rows"]
    )


def _draw_by_layer(data: pd.DataFrame, x: str, column: str, min_width: int) -> Panels:
    """Return one heat map for each run, of `column`, all on one scale."""
    magnitudes = data[column].astype(float).abs()
    limit = magnitudes[magnitudes < np.inf].max()
    runs = data.astype({column: float}).groupby("label", sort=False)
    titles = [escape_label(label) for label, _ in runs]
    digits = 2 if limit >= 0.1 else 4
    width = 62 + (10 + 7 * digits) * data[x].nunique()  # at which the cells' numbers fit
    has_numbers = width <= WIDTH
    height, width = min(400, 36 * data["layer"].nunique()), width * has_numbers
    plot = Panels(titles, height, max(min_width, width), left=48, min_page_width=width)
    for panel, (_, rows) in enumerate(runs):
        grid = rows.pivot(index="layer", columns=x, values=column)
        text: Any = grid.map(lambda value, digits=digits: _format_cell(value, digits))
        plot.add_trace(
            panel,
            type="heatmap",
            x=grid.columns,
            y=grid.index,
            z=grid,
            zmin=-limit,
            zmax=limit,
            text=text,
            texttemplate="%{text}" * has_numbers,
            hovertemplate=f"layer %{{y}}, {x} %{{x}}: %{{z:.4f}}<extra></extra>",
            colorscale=SIGNED_SCALE,
            showscale=False,
            xgap=2,
            ygap=2,
        )
    plot.update_axes(None, x=PLAIN_AXIS, y=PLAIN_AXIS | {"title": "layer", "dtick": 1})
    return plot


def _format_cell(value: float, digits: int) -> str:
    return (
        "" if not round(value, digits) else f"{value:.{digits}f}".replace("0.", ".", abs(value) < 1)
    )
