"""The gap to the ceiling, in groups of contexts."""

from collections.abc import Iterator

import pandas as pd

from colorscout.report.data import Pool
from colorscout.report.figures.style import (
    BLUE,
    GREY,
    ORANGE,
    Figure,
    Panels,
    escape_label,
    get_max_row,
)


def plot_by_band(pool: Pool) -> Iterator[Figure]:
    """Yield the figure of the gap by the posterior on the true op."""
    yield _plot_gap_breakdown(pool, "gap_by_band", "band", "posterior on the true op")


def plot_by_noise(pool: Pool) -> Iterator[Figure]:
    """Yield the figure of the gap by the number of noisy examples."""
    yield _plot_gap_breakdown(pool, "gap_by_noise", "noisy_examples", "number of noisy examples")


def plot_by_hue_gap(pool: Pool) -> Iterator[Figure]:
    """Yield the figure of hsvmix's scores by the angle between the hues."""
    data = pool.compute_means("hsvmix_by_hue_gap", "hue_gap")
    if data.empty:
        return
    plot = Panels(["", ""], 240, min_width=400, below=66)
    _draw_scores(
        plot,
        data,
        pool.concatenate_tables("hsvmix_by_hue_gap"),
        "hue_gap",
        "angle between the hues",
    )
    shares = ", ".join(f"{row.of_ceiling:.0%} at {row.hue_gap}" for row in data.itertuples())
    yield Figure(
        "hsvmix-by-hue-gap",
        "hsvmix by hue gap",
        "The op hsvmix averages two hues, which is hardest when they are opposite. These are the "
        "contexts with a posterior above 0.9 on it, and no grey in the query. EEM as a share "
        f"of the ceiling is {shares}. {pool.source}",
        "Charts of EEM beside its ceiling, and of KL, by the angle between the operands' hues.",
        data,
        plot.build_figure(),
    )


def _plot_gap_breakdown(pool: Pool, measurement: str, key: str, axis: str) -> Figure:
    data = pool.compute_means(measurement, key)
    parts = data["share"] * data["gap"]
    data["gap_share"] = parts / parts.sum()
    plot = Panels([""] * 3, 240, below=66)
    _draw_scores(plot, data, pool.concatenate_tables(measurement), key, axis)
    for name, column, color in ("of contexts", "share", GREY), ("of the gap", "gap_share", ORANGE):
        bars = {"x": _wrap_tick_labels(data[key]), "y": data[column], "marker": {"color": color}}
        plot.add_trace(2, type="bar", name=f"share {name}", **bars)
    plot.update_axes(2, y={"title": "share", "tickformat": ".0%"})
    widest = get_max_row(data, data["gap"])
    return Figure(
        measurement.replace("_", "-"),
        f"The gap by the {axis}",
        "An example is noisy when another op answered it. "
        * (key == "noisy_examples")
        + f"The gap is widest where the {axis} is {widest[key]}: EEM {widest['eem']:.3f} against a "
        f"ceiling of {widest['ceiling']:.3f}, at KL {widest['kl']:.3f}. That group holds "
        f"{widest['share']:.0%} of the contexts and {widest['gap_share']:.0%} of these runs' gap "
        f"of {parts.sum():.3f}. {pool.source}",
        f"Charts by the {axis}: EEM beside its ceiling, KL, and each group's share of the "
        "contexts and of the gap.",
        data,
        plot.build_figure(),
    )


def _draw_scores(
    plot: Panels, mean: pd.DataFrame, run_rows: pd.DataFrame, key: str, axis: str
) -> None:
    """Draw EEM and its ceiling in the first panel, and KL in the second."""
    x, is_pooled = _wrap_tick_labels(mean[key]), run_rows["run"].nunique() > 1
    ceiling = {"line": {"color": GREY, "dash": "dot"}, "marker": {"symbol": "diamond"}}
    plot.add_trace(0, x=x, y=mean["ceiling"], name="Bayes ceiling", **ceiling)
    for panel, (measure, title) in enumerate({"eem": "EEM", "kl": "KL (nats)"}.items()):
        if is_pooled:
            dash = {"symbol": "line-ew", "size": 14, "line": {"color": BLUE, "width": 1}}
            runs = {
                "text": run_rows["run"].map(escape_label),
                "mode": "markers",
                "marker": dash,
                "opacity": 0.6,
            }
            plot.add_trace(
                panel,
                x=_wrap_tick_labels(run_rows[key]),
                y=run_rows[measure],
                name="one run",
                **runs,
            )
        model = {
            "name": "mean" if is_pooled else "model",
            "line": {"color": BLUE},
            "marker": {"size": 8},
        }
        plot.add_trace(panel, x=x, y=mean[measure], **model)
        plot.update_axes(panel, y={"title": title, "rangemode": "tozero"})
    plot.update_axes(None, x={"title": axis, "type": "category", "showgrid": False, "tickangle": 0})


def _wrap_tick_labels(groups: pd.Series) -> pd.Series:
    """Return `groups` on two lines each, so that they fit side by side on a phone."""
    return groups.astype(str).str.replace(r" (\S+)$", r"<br>\1", regex=True)
