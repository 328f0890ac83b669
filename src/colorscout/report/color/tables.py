"""The report's tables for the color task."""

from collections.abc import Iterator
from operator import itemgetter

import pandas as pd

from colorscout.config.criteria import REMOVAL_COLUMNS, parse_criterion
from colorscout.formatting import format_criteria_met, format_number
from colorscout.report.color.edits import describe_other_removals
from colorscout.report.table import Table, create_number_formatter
from colorscout.tasks.color.thresholds import LANGUAGE_SCORES
lazy from colorscout.report.data import Pool, ReportData


def build_language_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of language-model scores, for runs that were trained on every token."""
    if "bits" not in report.runs:
        return
    runs = report.done.dropna(subset="bits")
    spreads = {f"{key}_sd": (key, "std") for key in LANGUAGE_SCORES}
    means = {key: (key, "mean") for key in LANGUAGE_SCORES}
    data = runs.groupby("arm", sort=False, as_index=False).agg(**means, **spreads)
    grammar_rows = [
        {"arm": f"the true grammar, on {task}"}
        | {key: rows[grammar_key].mean() for key, (_, grammar_key) in LANGUAGE_SCORES.items()}
        for task, rows in runs.groupby("task", sort=False)
    ]

    yield Table.from_frame(
        "language",
        "Whole lines",
        "For the runs that were trained on every token: Proctor's penalty and the cost of a token "
        "on held-out lines, and the share of freely written lines that repeat a pair of operands. "
        "The grammar's rate of loops is that of its sampled lines.",
        pd.concat([data, pd.DataFrame(grammar_rows)], ignore_index=True),
        {"arm": lambda row: row["arm"]}
        | {title: create_number_formatter(k, 4) for k, (title, _) in LANGUAGE_SCORES.items()},
    )


def build_removal_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of `removal`. With no `baseline`, task cost is against its first arm."""
    if not (removals := report.inspections.removals):
        return
    order = {arm: index for index, arm in enumerate(report.arm_names)}
    runs = report.done[report.done["label"].isin(removals)]
    runs = runs.sort_values("arm", key=lambda arm: arm.map(order), kind="stable")
    baseline = report.manifest.baseline or runs["arm"].iloc[0]
    baseline_eem = report.done[report.done["arm"] == baseline].set_index("seed")["eem"]
    runs = runs.assign(
        **{key: [removals[label][key] for label in runs["label"]] for key in REMOVAL_COLUMNS},
        task_cost=runs["seed"].map(baseline_eem) - runs["eem"],
    )
    titles = {key: key for key in REMOVAL_COLUMNS}
    titles |= {"task_cost": "task cost", "eem": "EEM", "kl": "KL"}
    for criterion in map(parse_criterion, report.manifest.criteria):
        if criterion.column in REMOVAL_COLUMNS:
            titles[criterion.column] = str(criterion)
    parts = [
        part
        for arm, rows in runs.groupby("arm", sort=False)
        for part in (
            rows[["label", "arm", *titles, "criteria_met"]],
            rows[list(titles)].mean().to_frame().T.assign(label=f"{arm}, mean", arm=arm),
        )
    ]
    op = report.manifest.removal
    yield Table.from_frame(
        "removal",
        f"Removing {op}",
        f"The edit projects the first axis out of every hidden state. An op's net drop is its fall "
        f"in EEM, less the median fall along the other axes. Removal is the net drop on {op}, as a "
        f"share of the way down to a Bayes predictive without {op}. Spill is the largest net "
        "drop on any other op, at any dose. Landing is how much nearer the edited answers are to "
        f"that predictive. Task cost is the EEM lost against the same seed of {baseline}."
        + describe_other_removals(report),
        pd.concat(parts, ignore_index=True),
        {"run": itemgetter("label")}
        | {title: create_number_formatter(key) for key, title in titles.items()}
        | ({"criteria met": format_criteria_met} if report.manifest.criteria else {}),
    )


def build_leak_table(pool: Pool) -> Iterator[Table]:
    """Yield the table of off-support mass, by op."""
    data = pool.compute_means("leak_by_op", "op")
    if data.empty:
        return
    agreement = pool.compute_means("top_answer_agreement", "among", "op").query(
        "among == 'confident'"
    )
    data = data.merge(agreement[["op", "agreement"]])
    mass = data["off_support"]
    yield Table.from_frame(
        "leak-by-op",
        "The leak by op",
        f"On confident contexts, {mass.min():.1%} to {mass.max():.1%} of the mass is off the "
        f"support, most of all for {data['op'].iloc[mass.argmax()]}. Other ops' answers get "
        f"{data['other_ops'].sum() / mass.sum():.0%} of it, where an even spread would give them "
        f"{data['even_spread'].sum() / mass.sum():.0%}. {pool.source}",
        data,
        {
            "op": lambda row: row["op"],
            "contexts": lambda row: f"{row['contexts']:,.0f}",
            "off the support": lambda row: format_number(row["off_support"]),
            "other ops' answers": lambda row: format_number(row["other_ops"]),
            "if spread evenly": lambda row: format_number(row["even_spread"]),
            "no op's answer": lambda row: format_number(row["no_op"]),
            "top answer is Bayes's": lambda row: f"{row['agreement']:.0%}",
        },
    )
