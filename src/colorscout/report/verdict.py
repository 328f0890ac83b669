"""What a report opens with: which arms meet the scout's criteria, and what the others miss."""

from typing import Any, NamedTuple

from colorscout.config.criteria import MAX_CRITERIA
from colorscout.evaluation.tables import Row
from colorscout.formatting import (
    format_count,
    format_criteria_met,
    format_interval,
    format_list,
    format_measure,
)
from colorscout.report.color.summary import format_color_headline
from colorscout.report.comparisons import get_digit_count, get_titled_differences
from colorscout.report.sequence.summary import format_sequence_headline
from colorscout.scoring.types import MEASURE_TITLES
lazy from colorscout.report.data import ReportData

MAX_LISTED_ARMS, MAX_LISTED_COMPARISONS = 8, 3


class Verdict(NamedTuple):
    headline: str
    arms: list[str]  # a sentence or two for each
    notes: list[str]


def build_verdict(report: ReportData) -> Verdict:
    """Return the opening of `report`. With no criteria of its own, it leads with the best arm."""
    rows = [row for row in report.arm_rows if row["seeds_met"] is not None]
    rows.sort(key=lambda row: -row["seeds_met"] / (row["seeds"] + row["failed"]))
    notes = _format_comparisons(report)
    if report.manifest.criteria and report.arm_rows:
        headline = _format_headline(report, rows)
    else:
        headline = (format_color_headline if report.is_color_task else format_sequence_headline)(
            report
        )
        rows = rows if len(rows) > 1 else []
    if len(rows) > MAX_LISTED_ARMS:  # then up to half of the list is for arms that miss
        notes.insert(0, f"The table of arms has the other {len(rows) - MAX_LISTED_ARMS}.")
        met, missed = ([r for r in rows if bool(r["criteria_met"]) == x] for x in (True, False))
        met = met[: max(MAX_LISTED_ARMS // 2, MAX_LISTED_ARMS - len(missed))]
        rows = (met + missed)[:MAX_LISTED_ARMS]
    return Verdict(headline, [_format_arm(report, row) for row in rows], notes)


def _format_headline(report: ReportData, rows: list[Row]) -> str:
    criteria = format_list(list(map(str, report.criteria["criterion"].unique())), MAX_CRITERIA)
    met = [row["arm"] for row in rows if row["criteria_met"]]
    if not rows:
        sentence = f"No finished run can be checked against {criteria}."
    elif met:
        has_seeds = any(row["seeds"] > 1 for row in rows)
        sentence = f"{format_list(met)} {'meet' if met[1:] else 'meets'} {criteria}"
        sentence += " in every seed." if has_seeds else "."
    elif (nearest := rows[0])["seeds_met"]:
        sentence = (
            f"No arm meets {criteria} in every seed; {nearest['arm']} does in "
            f"{format_criteria_met(nearest)}."
        )
    else:
        sentence = f"No run meets {criteria}."
    unfinished = {run.entry.id for run in report.members if run.state in ("new", "partial")}
    if unfinished:
        sentence += f" This leaves out {format_count(len(unfinished), 'unfinished run')}."
    return sentence


def _format_arm(report: ReportData, row: Row) -> str:
    has_seeds = row["seeds"] + row["failed"] > 1
    verdict = "met" if row["seeds_met"] else "not met"
    text = (
        f"{row['arm']}: {f'met in {format_criteria_met(row)} seeds' if has_seeds else verdict}, "
        f"with {MEASURE_TITLES[report.score]} {format_measure(row[report.score])} at KL "
        f"{format_measure(row['kl'])}."
    )
    results = report.criteria[report.criteria["arm"] == row["arm"]]
    misses: Any = results[results["is_met"].eq(False)].groupby("criterion", sort=False)
    for criterion, runs in misses:
        text += f" It misses {criterion} {_format_misses(runs, row['seeds'])}."
    if unknown := [str(c) for c in results[results["is_met"].isna()]["criterion"].unique()]:
        text += f" Some seeds cannot be checked against {format_list(unknown)}."
    if row["failed"]:
        text += f" {format_count(row['failed'], 'seed')} failed in training."
    return text + " Its seeds were screened, which flatters it." * row["screened"]


def _format_misses(runs: Any, seed_count: int) -> str:
    """Return the seeds of `runs` with their values; or if they are all the seeds, their range."""
    values = {run.seed: format_measure(run.value, run.limit) for run in runs.itertuples()}
    if len(values) < seed_count:
        seeds = format_list([f"{seed} ({value})" for seed, value in values.items()])
        return f"in seed{'s' * (len(values) > 1)} {seeds}"
    lowest, *others = (values[seed] for seed in runs.sort_values("value")["seed"])
    return f"in every seed ({lowest} to {others[-1]})" if others else f"({lowest})"


def _format_comparisons(report: ReportData) -> list[str]:
    """Return a sentence for each comparison of two arms, if there are few."""
    comparisons = [c for c in report.comparisons if c["kind"] == "arms"]
    return [
        f"{comparison['second']} minus {comparison['first']}, with 95% intervals over seeds: "
        + "; ".join(
            f"{title} {format_interval(value, get_digit_count(comparison))}, {value['verdict']}"
            for title, value in list(get_titled_differences(comparison).items())[:3]
        )
        + "."
        for comparison in (comparisons if len(comparisons) <= MAX_LISTED_COMPARISONS else [])
    ]
