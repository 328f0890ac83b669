"""The report's tables that hold for every task."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import pandas as pd

from colorscout.formatting import (
    format_cost,
    format_count,
    format_duration,
    format_interval,
    format_verdict,
)
from colorscout.report.comparisons import get_titled_differences, iter_comparison_tables
from colorscout.report.data import ReportData
from colorscout.report.table import Table, create_number_formatter


def build_round_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of each round's runs, time and cost."""
    runs = report.runs.drop_duplicates("id")  # a run under two labels was trained once
    if runs.empty:
        return
    run_costs = {key: runs[f"own_{key}"] for key in ("seconds", "dollars")}
    costs = runs.assign(done=runs["state"] == "done", **run_costs)  # so a trunk counts once
    groups = costs.groupby("round")
    data = groups.agg(
        runs=("label", "size"),
        done=("done", "sum"),
        fewest_steps=("steps", "min"),
        most_steps=("steps", "max"),
    )
    data = data.join(groups[["seconds", "dollars"]].sum(min_count=1)).reset_index()
    cost = data["dollars"].sum()
    yield Table.from_frame(
        "rounds",
        "Rounds",
        "A round is a numbered stage of the scout. "
        f"{data['done'].sum()} of {format_count(len(runs), 'run')} finished, in "
        f"{format_duration(data['seconds'].sum())} of wall time, summed over runs. "
        + (
            f"At list prices, that cost {format_cost(cost)}."
            if cost
            else "Only Modal runs have a cost."
        ),
        data,
        {
            "round": lambda row: str(row["round"]),
            "finished": lambda row: f"{row['done']} of {row['runs']}",
            "steps a run": lambda row: " to ".join(
                f"{steps:,}" for steps in sorted({row["fewest_steps"], row["most_steps"]})
            ),
            "time": lambda row: "–" if pd.isna(row["seconds"]) else format_duration(row["seconds"]),
            "cost": lambda row: "–" if pd.isna(row["dollars"]) else format_cost(row["dollars"]),
        },
    )


def build_lineage_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of the runs that branch from another, if there are any."""
    rows = [
        {
            "label": run.label,
            "trunk": trunk,
            "at": run.entry.settings["start.at"],
            "steps": run.entry.steps,
        }
        for run in report.members
        if (trunk := run.entry.settings.get("start.run"))
    ]
    if rows:
        yield Table.from_frame(
            "lineage",
            "What branched from what",
            "A branch continues from the weights that its trunk had at that step.",
            pd.DataFrame(rows),
            {
                "branch": itemgetter("label"),
                "trunk": itemgetter("trunk"),
                "from step": lambda row: f"{row['at']:,}",
                "to step": lambda row: f"{row['steps']:,}",
            },
        )


def build_comparison_tables(report: ReportData) -> Iterator[Table]:
    """Yield one table for all the comparisons of arms, and several for each comparison of runs."""
    rows = [
        {
            "first": comparison["first"],
            "second": comparison["second"],
            "method": comparison["method"],
        }
        | {
            "measure": title,
            **{
                key: difference[key]
                for key in ("difference", "low", "high", "verdict", "seeds_needed")
            },
        }
        for comparison in report.comparisons
        if comparison["kind"] == "arms"
        for title, difference in get_titled_differences(comparison).items()
    ]
    if rows:
        warnings = [
            f"For {comparison['second']} against {comparison['first']}, {text}."
            for comparison in report.comparisons
            for text in comparison["warnings"] * (comparison["kind"] == "arms")
        ]
        yield Table.from_frame(
            "over-seeds",
            "Arms, over their seeds",
            " ".join(
                [
                    "Each difference has a 95% t interval over seeds. Where that includes 0, the "
                    "seeds needed are those an arm would take to find a difference of this size "
                    "four times in five.",
                    *warnings,
                ]
            ),
            pd.DataFrame(rows, dtype=object),
            {
                "arms": lambda row: f"{row['second']} minus {row['first']}",
                "measure": lambda row: row["measure"],
                "difference": lambda row: format_interval(row, 4 if report.is_color_task else 5),
                "method": lambda row: row["method"],
                "verdict": format_verdict,
            },
        )
    audits = (comparison for comparison in report.comparisons if comparison["kind"] == "runs")
    for count, comparison in enumerate(audits, start=1):
        for table in iter_comparison_tables(comparison):
            yield replace(table, name=f"audit-{count}-{table.name}")


def build_evaluation_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of each arm's mean scores under each evaluation."""
    if report.evaluations.empty:
        return
    groups = report.evaluations.query("op == 'all'").groupby(["arm", "evaluation"], sort=False)
    measures, digits = {"KL": "kl", "loss": "loss", "Bayes loss": "bayes_loss"}, 5
    if report.is_color_task:
        measures, digits = {"EEM": "eem", "KL": "kl", "ceiling": "ceiling", "gap": "gap"}, 3
    yield Table.from_frame(
        "evaluations",
        "Each arm under each evaluation",
        f"An evaluation scores the same weights on another task, or with an edit to their hidden "
        f"states. These are means over seeds, on the {report.draw} draw.",
        groups[list(measures.values())].mean().reset_index(),
        {"arm": itemgetter("arm"), "evaluation": itemgetter("evaluation")}
        | {title: create_number_formatter(key, digits) for title, key in measures.items()},
    )
