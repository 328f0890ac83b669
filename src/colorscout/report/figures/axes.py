"""The axes of figures: their titles, scales and ticks."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from colorscout.report.data import ReportData
from colorscout.report.figures.style import escape_label

PAIR_SYMBOLS = ("a", "?", "b", "=", "y", ",")
MIN_LOG_RATIO = 5  # of the largest value to the smallest, for a log axis
AXIS_TITLES = {
    "batch": "batch size",
    "eem": "EEM",
    "eem_change": "change in EEM",
    "gap": "gap to the ceiling",
    "gap_change": "change in the gap",
    "kl": "KL (nats)",
    "kl_change": "change in KL (nats)",
    "lines": "lines seen in training",
    "loss": "loss (nats)",
    "loss_change": "change in loss (nats)",
    "lr": "peak learning rate",
    "model.depth": "number of blocks",
    "model.heads": "number of heads",
    "probe_r2": "R² of the probe",
    "steps": "training steps",
    "task.examples": "number of examples",
    "task.length": "sequence length",
    "task.pool": "pool size",
    "task.replacement": "replacement noise",
    "task.uniform_noise": "uniform noise",
}


def get_axis_title(key: str) -> str:
    """Return the setting or the column `key` in words, escaped for plotly."""
    words = key.removeprefix("task.").removeprefix("losses.").replace(".", " ").replace("_", " ")
    return AXIS_TITLES.get(key) or escape_label(words)


def build_row_axis(names: Sequence[Any]) -> tuple[dict[str, Any], int, int]:
    """Return a y axis with a row for each name, top down; its margin; and a row's height."""
    lines = [textwrap.wrap(str(name), 20, max_lines=3, placeholder="…") or [""] for name in names]
    ticks = {
        "tickvals": list(range(len(names))),
        "ticktext": ["<br>".join(map(escape_label, item)) for item in lines],
    }
    margin = 16 + round(6.6 * max(len(line) for item in lines for line in item))
    return ticks | {"range": [len(names) - 0.5, -0.5]}, margin, 9 + 15 * max(map(len, lines))


def build_position_axis(
    report: ReportData, length: int, max_tick_count: int = 30
) -> dict[str, Any]:
    """Return an axis of the `length` positions of a prompt. The color task's show their tokens."""
    if not report.is_color_task:
        return {"title": "position"}
    stride = len(PAIR_SYMBOLS) * math.ceil(length / len(PAIR_SYMBOLS) / max_tick_count * 2)
    positions = range(length) if length <= max_tick_count else range(4, length, stride)
    ticks = [PAIR_SYMBOLS[position % len(PAIR_SYMBOLS)] for position in positions]
    return {
        "title": "token of the line",
        "tickvals": [*positions],
        "ticktext": ticks,
        "tickangle": 0,
    }


def build_log_axis(values: pd.Series) -> dict[str, Any]:
    """Return a log axis that covers the positive `values`, with at least two ticks."""
    powers = np.log10(_select_positive(values))
    axis: dict[str, Any] = {"type": "log", "tickformat": "~g"}
    if not len(powers):
        return axis
    low, high = powers.min(), powers.max()
    margin = max(0.06 * (high - low), (0.8 - (high - low)) / 2)
    axis["range"] = [low - margin, high + margin]
    if low < -4:  # or the labels would run into the title
        axis["tickformat"] = ".0e"
    if high - low > 2:
        return axis | {"dtick": 1 + (high - low) // 6}
    decades = range(math.floor(low) - 1, math.ceil(high) + 1)
    return axis | {"tickvals": [float(f"{m}e{power}") for power in decades for m in (1, 2, 5)]}


def build_scale(values: pd.Series, has_zero: bool = True) -> dict[str, Any]:
    """Return a log axis if `values` are positive and span MIN_LOG_RATIO, or else a linear one.

    With `has_zero`, a linear axis reaches 0.
    """
    finite = values[values.abs() < np.inf]
    if 0 < MIN_LOG_RATIO * finite.min() <= finite.max():
        return build_log_axis(finite)
    return {"rangemode": "tozero"} if has_zero else {}


def describe_hidden_values(values: pd.Series) -> str:
    """Return a sentence for the caption, if a log axis cannot show some of `values`."""
    hidden_count = len(values) - len(_select_positive(values))
    return (
        f" The log axis cannot show {hidden_count} of the values; the CSV has them."
        if hidden_count
        else ""
    )


def _select_positive(values: pd.Series) -> pd.Series:
    return values[values.between(0, np.inf, inclusive="neither")]


def build_score_axis(report: ReportData, values: pd.Series) -> dict[str, Any]:
    """Return the scale for a column of scores."""
    if values.name == "kl":
        return build_scale(values)
    return {"rangemode": "tozero"} if report.is_color_task else {}
