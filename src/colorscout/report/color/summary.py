"""What the report of the color task opens with: a verdict, and the arms in order."""

from collections.abc import Callable, Iterator

import pandas as pd

from colorscout.evaluation.tables import Row
from colorscout.formatting import (
    format_count,
    format_distinct_pair,
    format_number,
)
from colorscout.report.summary import create_arm_table, format_failures
from colorscout.report.table import Table, create_number_formatter
from colorscout.tasks.color.thresholds import PASS_MARGIN
lazy from colorscout.report.data import ReportData


def format_color_headline(data: ReportData) -> str:
    """Return the best arm's scores and whether it passes, in a sentence or two."""
    if not data.arm_rows:
        return f"None of its {format_count(len(data.members), 'run')} has finished."
    if (task_count := data.done["task"].nunique()) > 1:
        passing = sum(row["eem"] >= row["pass_line"] and not row["failed"] for row in data.arm_rows)
        return (
            f"The arms are scored on {task_count} different tasks, so none is the best. "
            f"{passing} of {len(data.arm_rows)} reach the pass line of their own task."
        )
    best = data.arm_rows[0]
    eem, line = format_distinct_pair(best["eem"], best["pass_line"])
    verdict = "passes" if best["eem"] >= best["pass_line"] else "fails"
    if 0 < best["passed"] < best["seeds"]:
        verdict += f" on average ({best['passed']} of {best['seeds']} seeds pass)"
    caveats = " Its seeds were screened, which flatters it." * best["screened"]
    caveats += format_failures(data)
    if best["failed"]:
        return f"No arm finished in all of its seeds, so none is the best.{caveats}"
    return (
        f"The {'best' if data.arm_rows[1:] else 'only finished'} arm is {best['arm']}, with EEM "
        f"{eem} at KL {format_number(best['kl'], digits=4)}, a gap of {best['gap']:.4f} to the "
        f"Bayes ceiling: it {verdict}, as the pass line is {line}.{caveats}"
    )


def build_arm_table(data: ReportData) -> Iterator[Table]:
    """Yield the table of each arm's EEM, KL and verdict."""
    if not data.arm_rows:
        return

    def format_pass_count(row: Row) -> str:
        seed_count = row["seeds"] + row["failed"]
        return {0: "no", seed_count: "yes"}.get(row["passed"], f"{row['passed']} of {seed_count}")

    columns: dict[str, Callable[[Row], str]] = {
        "EEM": lambda row: (
            format_distinct_pair(row["eem"], row["pass_line"])[0]
            + ("" if pd.isna(row["eem_sd"]) else f" ± {row['eem_sd']:.4f}")
        ),
        "KL": create_number_formatter("kl", 4),
        "gap": lambda row: format_number(row["gap"], digits=4),
        "ceiling": lambda row: format_number(row["ceiling"], digits=4),
    }
    note = " The gap is the ceiling minus EEM."
    if not data.manifest.criteria:
        columns["pass line"] = lambda row: format_distinct_pair(row["eem"], row["pass_line"])[1]
        columns["passes"] = format_pass_count
        note += f" A run passes when its gap is {PASS_MARGIN} or less."
    if data.done["task"].nunique() > 1:
        note += " The arms have different tasks, so compare their gaps, not their EEMs."
    table = pd.DataFrame(data.arm_rows).drop(columns="settings")
    yield create_arm_table(data, table, columns, note=note)
