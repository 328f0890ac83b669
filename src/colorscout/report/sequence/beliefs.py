"""The linear probe for a sequence task's beliefs, and the geometry that it finds."""

import colorsys
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
import pandas as pd

from colorscout.config.dopesheet import Floats
from colorscout.formatting import format_number
from colorscout.report.table import Table, create_number_formatter
lazy from colorscout.report.data import ReportData
lazy from colorscout.report.figures.style import Figure, Panels, escape_label, to_css_colors

MAX_PLOTTED_RUNS = 6
SIMPLEX_CORNERS = np.array([(0, 0), (1, 0), (0.5, 0.75**0.5)])


def build_probe_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of each probed run's R² and mean squared error, by layer."""
    rows = [
        {"label": label} | row
        for label, probe in report.inspections.probes["belief"].items()
        for row in probe["rows"]
    ]
    if rows:
        yield Table.from_frame(
            "probe",
            "How well a linear probe gives the belief",
            "The belief is Bayes's posterior over the hidden states. Each probe is one affine map, "
            f"fitted on other sequences and scored on the {report.draw} draw. Layer 0 is the "
            'embedding, and "all" is every layer concatenated.',
            pd.DataFrame(rows),
            {
                "run": itemgetter("label"),
                "layer": lambda row: str(row["layer"]),
                "R²": create_number_formatter("r2", 4),
                "mean squared error": create_number_formatter("mse", 6),
            },
        )


def plot_belief_geometry(report: ReportData) -> Iterator[Figure]:
    """For each probed run, yield the figure of Bayes's beliefs beside those read from the model."""
    for number, (label, probe) in enumerate(
        list(report.inspections.probes["belief"].items())[:MAX_PLOTTED_RUNS], start=1
    ):
        beliefs, predicted = np.array(probe["beliefs"]), np.array(probe["predicted"])
        projection = _choose_projection(beliefs)
        points = {"bayes": beliefs @ projection, "model": predicted @ projection}
        low, high = points["bayes"].min(0), points["bayes"].max(0)
        margin = 0.08 * (high - low).max() or 1
        tints = np.array(
            [
                colorsys.hsv_to_rgb(h, 0.8, 0.9)
                for h in np.arange(beliefs.shape[1]) / beliefs.shape[1]
            ]
        )
        marker = {
            "size": 3 if len(beliefs) > 200 else 6,
            "color": to_css_colors((beliefs @ tints).clip(0, 1)),
        }
        plot = Panels(["Bayes", escape_label(label)], 360, min_width=360, left=8, below=12, right=8)
        for panel, xy in enumerate(points.values()):
            plot.add_trace(
                panel, x=xy[:, 0], y=xy[:, 1], mode="markers", marker=marker, hoverinfo="skip"
            )
            x, y = (
                {"visible": False, "constrain": "domain", "range": [a - margin, b + margin]}
                for a, b in zip(low, high, strict=True)
            )
            plot.update_axes(panel, x=x, y=y | {"scaleanchor": plot.get_axis_names(panel)[0]})
        view = (
            "the simplex of the three states"
            if beliefs.shape[1] == 3
            else "the beliefs' first two principal components"
        )
        yield Figure(
            "beliefs" + f"-{number}" * (number > 1),
            f"The belief geometry of {label}",
            f"Each dot is one distinct belief, in {view}. One panel has Bayes's belief, "
            "and the other the linear probe's reading of the model's last layer, with R² = "
            f"{format_number(probe['rows'][-2]['r2'], digits=4)}. A dot's hue is its true belief "
            "in both.",
            "Two scatter plots of beliefs: those of Bayes, and those read from the model.",
            pd.DataFrame(
                {
                    f"{side}_{axis}": xy[:, i]
                    for side, xy in points.items()
                    for i, axis in enumerate("xy")
                }
            ),
            plot.build_figure(),
        )


def _choose_projection(beliefs: Floats) -> Floats:  # (states, 2)
    if beliefs.shape[1] == len(SIMPLEX_CORNERS):
        return SIMPLEX_CORNERS
    components = np.linalg.svd(beliefs - beliefs.mean(0), full_matrices=False).Vh[:2]
    return np.pad(components, ((0, 2 - len(components)), (0, 0))).T
