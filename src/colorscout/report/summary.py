"""The settings of a scout's arms, and how they differ."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import pandas as pd

from colorscout.config.base import Settings
from colorscout.evaluation.tables import Row, find_varying_keys, to_table_cell
from colorscout.formatting import (
    format_criteria_met,
    format_seed_count,
    format_setting,
)
from colorscout.report.data import ReportData
from colorscout.report.table import Table

MAX_LISTED_FAILURES = 4


def build_settings_table(data: ReportData) -> Iterator[Table]:
    """Yield the table of the settings that vary by arm, with the shared ones as its caption."""
    if not (rows := data.arm_rows):
        return
    keys = find_varying_keys(row["settings"] for row in rows)
    shared = "; ".join(
        f"{key} = {_format_value(value)}"
        for key, value in rows[0]["settings"].items()
        if key not in keys and value is not None and value is not False and "@code" not in key
    )
    records = [
        {"arm": row["arm"]} | {key: to_table_cell(row["settings"].get(key)) for key in keys}
        for row in rows
    ]
    grid = [["arm", *keys]]
    grid += [[row["arm"], *(_format_cell(row["settings"], key) for key in keys)] for row in rows]
    if len(keys) > len(rows):  # the shorter side goes across the page
        grid = [list(column) for column in zip(*grid, strict=True)]
        grid[0][0] = "setting"
    title = "The settings that vary by arm" if keys else "Settings"
    yield Table("settings", title, f"Every arm has {shared}.", records, grid[0], grid[1:])


def _format_cell(settings: Settings, key: str) -> str:
    """Return the value of `key`: "false" if it is off, and a dash if it does not apply."""
    return _format_value(settings[key]) if key in settings else "–"


def build_difference_table(data: ReportData) -> Iterator[Table]:
    """Yield the table of every setting in which each arm differs from the base arm."""
    if len(data.arm_rows) < 2:
        return
    base, changes = describe_differences(data)
    if cells := [[arm, changes[arm]] for arm in data.arms if changes[arm]]:
        records = [{"arm": arm, "base": base, "differences": text} for arm, text in cells]
        title, headings = f"How each arm differs from {base}", ["arm", "settings"]
        yield Table("differences", title, "", records, headings, cells, has_text_column=True)


def describe_differences(data: ReportData) -> tuple[str, dict[str, str]]:
    """Return the baseline, or else the arm closest to the others; and how each differs from it."""
    by_arm = {row["arm"]: row["settings"] for row in data.arm_rows}
    settings = {name: by_arm[name] for name in data.arm_names if name in by_arm}
    keys = [
        key for key in find_varying_keys(settings.values()) if not key.startswith("evaluation.")
    ]

    def list_changed_keys(name: str, base: str) -> list[str]:
        return [key for key in keys if settings[name].get(key) != settings[base].get(key)]

    def format_changes(name: str) -> str:
        differing = list_changed_keys(name, base)
        return "; ".join(
            f"{key} = {_format_value(settings[name][key])}"
            if key in settings[name]
            else f"no {key}"
            for key in [key for key in differing if "@code" not in key] or differing
        )

    baseline = data.manifest.baseline
    base = min(
        [baseline] if baseline and baseline in settings else list(settings)[:100],
        key=lambda base: sum(len(list_changed_keys(name, base)) for name in settings),
    )
    return base, {name: format_changes(name) for name in settings}


def _format_value(value: Any) -> str:
    return format_setting(value).replace(",", ", ")


def format_failures(report: ReportData) -> str:
    """Return a sentence, with a leading space, for each of the first arms with failed seeds."""
    return "".join(
        f" {row['arm']} failed in {row['failed']} of {row['failed'] + row['seeds']} seeds."
        for row in [row for row in report.arm_rows if row["failed"]][:MAX_LISTED_FAILURES]
    )


def create_arm_table(
    report: ReportData,
    data: pd.DataFrame,
    scores: Mapping[str, Callable[[Row], str]],
    unit: str = "",
    note: str = "",
) -> Table:
    """Return the table of the arms in `data`, best first, with `scores` as its middle columns.

    `unit` follows the name of the draw in the caption, and `note` ends the caption.
    """
    data.insert(1, "task", data["arm"].map(report.done.groupby("arm")["task"].first()))
    columns: dict[str, Callable[[Row], str]] = {
        "arm": itemgetter("arm"),
        "seeds": lambda row: format_seed_count(row) + ", screened" * row["screened"],
        **scores,
    }
    if report.manifest.criteria:
        verdicts = {row["arm"]: format_criteria_met(row) for row in report.arm_rows}
        columns["criteria met"] = lambda row: verdicts[row["arm"]]
    return Table.from_frame(
        "arms",
        "The arms, by KL" + " within each task" * (data["task"].nunique() > 1),
        "An arm is a set of runs that differ only in their seed. Scores are on "
        f"{report.where}{unit}: the mean over seeds, ± their standard deviation. The order is by "
        f"KL on the validation draw, and an arm with failed seeds comes after those without.{note}",
        data,
        columns,
    )
