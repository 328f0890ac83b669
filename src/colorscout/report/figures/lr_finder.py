"""The LR finder's curve."""

import math
from collections.abc import Iterator

import pandas as pd

from colorscout.formatting import format_count, format_lr_result
from colorscout.report.data import ReportData
from colorscout.report.figures.axes import build_log_axis
from colorscout.report.figures.style import BLUE, ORANGE, Figure, Panels


def plot_lr_results(report: ReportData) -> Iterator[Figure]:
    """Yield a figure for each of the LR finder's results."""
    for number, result in enumerate(report.lr_results, start=1):
        data = pd.DataFrame(result["probes"], dtype=float)
        # Findings from before format 3 have only the training loss.
        measure, title = ("kl", "KL") if "kl" in data else ("loss", "training loss")
        trained, diverged = data.dropna(), data[data[measure].isna()]
        plot = Panels([" "], 280)
        for name, probes, symbol in [
            ("first sweep", trained[trained["zoom"] == 0], "circle"),
            ("zoomed in", trained[trained["zoom"] > 0], "circle-open"),
        ]:
            marker = {"color": BLUE, "size": 9, "symbol": symbol}
            plot.add_trace(
                0, x=probes["lr"], y=probes[measure], name=name, mode="markers", marker=marker
            )
        plot.add_trace(
            0,
            x=trained["lr"],
            y=trained[measure],
            mode="lines",
            line={"color": BLUE},
            hoverinfo="skip",
        )
        top = [trained[measure].max() if len(trained) else 0] * len(diverged)
        cross = {"mode": "markers", "marker": {"symbol": "x", "size": 11}}
        plot.add_trace(0, x=diverged["lr"], y=top, name="diverged", **cross, hoverinfo="x+name")
        if rate := result["suggestion"]:
            full_height = {"yref": "y domain", "y0": 0, "y1": 1, "layer": "below"}
            band = {"type": "rect", "fillcolor": ORANGE, "opacity": 0.18, "line": {"width": 0}}
            plot.layout["shapes"] = [
                full_height | band | {"x0": result["low"], "x1": result["high"]},
                full_height
                | {"type": "line", "x0": rate, "x1": rate, "line": {"color": ORANGE, "width": 2}},
            ]
            # On a log axis a shape is placed by its value, but a label by the logarithm.
            label = {"y": 1, "yref": "y domain", "yanchor": "bottom", "showarrow": False}
            plot.layout["annotations"] = [
                label | {"x": math.log10(rate), "text": f"suggested: {rate:g}"}
            ]
        # The usable range of a long run may lie below every probe.
        rates = pd.Series([*data["lr"], *filter(None, [result["low"], result["high"]])])
        plot.update_axes(
            0, x={"title": "learning rate", **build_log_axis(rates)}, y={"title": f"{title} (nats)"}
        )
        yield Figure(
            "lr-finder" + (f"-{number}" if number > 1 else ""),
            f"The LR finder on {result['arm']}",
            f"Each dot is the {title} after {result['steps']} steps at one peak rate, from the "
            f"first weights of {result['label']}. A longer run needs a lower rate. "
            f"{format_lr_result(result)}"
            + (f" {format_count(len(diverged), 'probe')} diverged." if len(diverged) else ""),
            f"A line chart of {title} against learning rate, from {data['lr'].min():.3g} to "
            f"{data['lr'].max():.3g}. {format_lr_result(result)}",
            data,
            plot.build_figure(),
        )
