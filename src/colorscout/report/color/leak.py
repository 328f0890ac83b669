"""Where the mass goes that leaves the support."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from colorscout.report.data import Pool
from colorscout.report.figures.axes import build_log_axis, describe_hidden_values
from colorscout.report.figures.style import BLUE, ORANGE, Figure, Panels, escape_label
from colorscout.tasks.color.analysis.correlation import MIN_PREDICTORS, leak_correlation
from colorscout.tasks.color.thresholds import DISTANCES

REGIONS = {"anywhere": "anywhere in the cube", "operand box": "inside the operand box"}
KINDS = {"other ops": ("another op's answer", ORANGE), "no op": ("a color that no op gives", BLUE)}


def plot_by_distance(pool: Pool) -> Iterator[Figure]:
    """Yield the figure of off-support mass against distance from the support."""
    data = pool.compute_means("leak_by_distance", "region", "kind", "distance")
    if data.empty:
        return
    mass = data.pivot_table("mass", "distance", ["region", "kind"]).reindex(list(DISTANCES))
    plot = Panels(list(REGIONS.values()), 260, min_width=400, left=72, below=66)
    ticks = [name.replace(" ", "<br>", 1) for name in mass.index]
    for region, kind in data[["region", "kind"]].drop_duplicates().to_numpy():
        name, color = KINDS[kind]
        line = {"name": name, "line": {"color": color}, "marker": {"size": 8}}
        plot.add_trace(list(REGIONS).index(region), x=ticks, y=mass[region, kind], **line)
    x_axis = {
        "title": "grid steps from the support",
        "type": "category",
        "showgrid": False,
        "tickangle": 0,
    }
    plot.update_axes(
        None, x=x_axis, y={"title": "mean mass on one color", **build_log_axis(data["mass"])}
    )

    claims = ""
    for region, where in REGIONS.items():
        both = mass.reindex(columns=pd.MultiIndex.from_product([[region], list(KINDS)]))[region]
        ratio = (both["other ops"] / both["no op"]).dropna()
        if len(ratio):
            claims += (
                f" {where.capitalize()}, another op's answer gets {ratio.min():.1f} to "
                f"{ratio.max():.1f} times the mass of a color as far away that no op gives."
            )
    others = data[(data["region"] == "anywhere") & (data["kind"] == "other ops")]
    if (total := others["mass"] * others["pairs"]).sum():
        nearest = total[others["distance"] == "1"].sum() / total.sum()
        claims += f" Of the mass on other ops' answers, {nearest:.0%} is one step away."
    yield Figure(
        "leak-by-distance",
        "The leak by distance",
        "Colors off the support, on confident contexts. A grid step is one of a channel's five "
        "steps from none to full. The operand box is the colors that lie between the query's two "
        f"on every channel.{claims} {pool.source}" + describe_hidden_values(data["mass"]),
        "Line charts of the mass on an off-support color against its distance from the support, "
        "for other ops' answers and for colors that no op gives.",
        data,
        plot.build_figure(),
    )


def plot_confusion(pool: Pool) -> Iterator[Figure]:
    """Yield the heat map of the mass that each op loses to each other op."""
    data = pool.compute_means("op_confusion", "op", "onto").merge(
        pool.compute_means("op_overlap", "op", "onto").drop(columns="contexts", errors="ignore")
    )
    if data.empty:
        return
    ops = list(data["onto"].unique())
    mass, overlap = (
        data.pivot_table(column, "op", "onto").reindex(index=ops, columns=ops).to_numpy()
        for column in ("mass", "overlap")
    )
    diagonal = np.eye(len(ops), dtype=bool)
    plot = Panels(
        [""], 36 * len(ops) + 30, left=96, below=92, right=58, min_page_width=160 + 34 * len(ops)
    )
    bar = {
        "thickness": 10,
        "x": 1,
        "xanchor": "right",
        "xref": "container",
        "xpad": 2,
        "len": 0.6,
        "y": 0.6,
    }
    for shown, low, high in [
        (diagonal, "rgba(139,146,156,0.3)", "rgba(139,146,156,0.3)"),
        (~diagonal, "rgba(232,121,12,0.02)", "rgba(232,121,12,0.85)"),
    ]:
        values = np.where(shown, mass, np.nan)
        plot.add_trace(
            0,
            type="heatmap",
            x=ops,
            y=ops,
            z=values,
            zmin=0,
            zmax=np.nan_to_num(values).max() or 1,
            text=[
                ["" if np.isnan(v) else f"{v:.3f}".removeprefix("0") for v in row] for row in values
            ],
            texttemplate="%{text}",
            customdata=overlap,
            hovertemplate="%{y} onto %{x}: %{z:.3f}<br>overlap %{customdata:.2f}<extra></extra>",
            hoverongaps=False,
            colorscale=[[0, low], [1, high]],
            showscale=low != high,
            colorbar=bar | {"outlinewidth": 0, "tickfont": {"size": 11}},
            xgap=2,
            ygap=2,
        )
    axis_style = {"showgrid": False, "showline": False, "ticks": "", "type": "category", "dtick": 1}
    plot.update_axes(
        0,
        x={"title": "answers of", **axis_style},
        y={"title": "true op", "autorange": "reversed", **axis_style},
    )

    largest = data[data["op"] != data["onto"]].nlargest(3, "mass")
    leaks = "; ".join(
        f"{row.op} onto {row.onto}, {row.mass:.3f} (overlap {row.overlap:.2f})"
        for row in largest.itertuples()
    )
    yield Figure(
        "op-confusion",
        "Op confusion",
        "On confident contexts. The diagonal is the mass on the true op's colors, and any other "
        "cell the mass on colors that its column's op gives and the true op does not. An empty "
        f"row had no confident context. {f'The largest leaks are {leaks}. ' if leaks else ''}"
        f"The overlap is how much of Bayes's own answer lies on that op's colors. {pool.source}",
        f"A {len(ops)} by {len(ops)} heat map of the mass that each op loses to each other op.",
        data,
        plot.build_figure(),
    )


def plot_against_eem(pool: Pool) -> Iterator[Figure]:
    """Yield the scatter plots of each run's scores against its mass on other ops' answers."""
    data = leak_correlation(pool.analyses)
    if len(data) < MIN_PREDICTORS:
        return
    plot = Panels(["", ""], 240, min_width=400)
    for panel, (measure, title) in enumerate({"eem": "EEM", "kl": "KL (nats)"}.items()):
        dots = {"mode": "markers", "marker": {"color": BLUE, "size": 9, "opacity": 0.75}}
        plot.add_trace(
            panel,
            x=data["leak"],
            y=data[measure],
            text=data["run"].map(escape_label),
            hoverinfo="text+x+y",
            **dots,
        )
        plot.update_axes(panel, x={"title": "mass on other ops' answers"}, y={"title": title})
    r = data["r"].iloc[0]
    yield Figure(
        "leak-against-eem",
        "The mass on other ops' answers, against the final score",
        f"One dot for each of the {len(data)} pooled runs. This is one part of the leak, "
        "as a mean over confident contexts. "
        + ("" if pd.isna(r) else f"Its correlation with EEM is r = {r:.2f}."),
        "Scatter plots of each run's EEM and KL against its mass on other ops' answers.",
        data,
        plot.build_figure(),
    )
