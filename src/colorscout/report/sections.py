"""The report's sections. Each builder yields the tables or figures that its data supports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from colorscout.formatting import format_count, format_list
from colorscout.report import summary, tables
from colorscout.report.color import cubes, edits, gap, leak
from colorscout.report.color.curves import plot_by_round
from colorscout.report.color.summary import build_arm_table
from colorscout.report.color.tables import (
    build_language_table,
    build_leak_table,
    build_removal_table,
)
from colorscout.report.data import Pool
from colorscout.report.figures import curves, internals, lr_finder, probes, sweeps, transplants
from colorscout.report.figures.criteria import plot_criteria
from colorscout.report.figures.lengths import plot_against_length
from colorscout.report.sequence.beliefs import build_probe_table, plot_belief_geometry
from colorscout.report.sequence.scores import plot_by_position, plot_evaluations_by_setting
from colorscout.report.sequence.summary import build_loss_table
from colorscout.report.table import Table
lazy from colorscout.report.color.final_scores import plot_final_scores
lazy from colorscout.report.data import ReportData
lazy from colorscout.report.figures.style import Figure

type Builders = dict[str, tuple[Callable[[Any], Iterable[Table | Figure]], ...]]  # by heading

COMPARISONS = tables.build_comparison_tables, transplants.plot_effects
INTERNALS = (
    probes.plot_probes_over_training,
    internals.plot_patching,
    internals.plot_head_ablations,
    internals.plot_attention,
)
TRAINING_DETAILS = (
    curves.plot_losses,
    curves.plot_against_time,
    lr_finder.plot_lr_results,
    tables.build_round_table,
)
# These take a `ReportData`.
COLOR_SECTIONS: Builders = {
    "Scores": (
        plot_criteria,
        build_arm_table,
        summary.build_difference_table,
        tables.build_lineage_table,
        plot_final_scores,
        plot_against_length,
        summary.build_settings_table,
        sweeps.plot_by_setting,
        build_language_table,
    ),
    "Comparisons": COMPARISONS,
    "Evaluations": (
        build_removal_table,
        edits.plot_removal,
        tables.build_evaluation_table,
        sweeps.plot_by_evaluation,
        edits.plot_by_dose,
    ),
    "Inside the model": (probes.plot_probes_by_position, *INTERNALS),
    "Training": (curves.plot_all_runs, plot_by_round, *TRAINING_DETAILS),
}
SEQUENCE_SECTIONS: Builders = {
    "Scores": (
        plot_criteria,
        build_loss_table,
        summary.build_difference_table,
        tables.build_lineage_table,
        plot_against_length,
        plot_evaluations_by_setting,
        plot_by_position,
        summary.build_settings_table,
        sweeps.plot_by_setting,
    ),
    "Comparisons": COMPARISONS,
    "Evaluations": (tables.build_evaluation_table, sweeps.plot_by_evaluation),
    "Beliefs": (plot_belief_geometry, build_probe_table),
    "Inside the model": INTERNALS,
    "Training": (curves.plot_all_runs, *TRAINING_DETAILS),
}
# These take a `Pool` of the color task's runs.
POOLED_SECTIONS: Builders = {
    "Where the gap sits": (gap.plot_by_band, gap.plot_by_noise),
    "The leak": (
        build_leak_table,
        leak.plot_by_distance,
        leak.plot_confusion,
        leak.plot_against_eem,
    ),
    "Expected answers": (cubes.plot_by_op, gap.plot_by_hue_gap, cubes.plot_by_hue_gap),
}
POOLED_NOTES = {
    "Where the gap sits": "The gap is the Bayes ceiling minus EEM. The posterior is the "
    "probability that Bayes gives to an op, once it has read a context's examples.",
    "The leak": "A context is confident when the posterior on its true op is above 0.99. Its "
    "support is the colors to which Bayes gives at least 0.02, and the leak is the mass, or "
    "probability, that a model puts anywhere else.",
}


@dataclass(frozen=True)
class Section:
    heading: str
    items: list[Table | Figure]
    note: str = ""


def build_sections(parts: list[ReportData], on_stage: Callable[[str], None]) -> list[Section]:
    """Return the sections of all `parts` that have any item. Every item has a distinct name."""
    sections = []

    def add_sections(builders: Builders, source: object, label: str, note: str = "") -> None:
        for heading, functions in builders.items():
            on_stage(f"drawing {heading.lower()}")
            suffix = f"-{label.replace(' ', '-')}" if label not in ("", "task 1") else ""
            items = [
                replace(item, name=item.name + suffix)
                for build in functions
                for item in build(source)
            ]
            title = ", ".join(filter(None, [heading, label]))
            sections.append(
                Section(title, items, f"{POOLED_NOTES.get(heading, '')} {note}".strip())
            )
            note = "" if items else note  # it is said once

    for data in parts:
        if not data.is_color_task:
            add_sections(SEQUENCE_SECTIONS, data, "sequence tasks" * (len(parts) > 1))
            continue
        add_sections(COLOR_SECTIONS, data, "")
        for number, pool in enumerate(data.pools, start=1):
            label = f"task {number}" * (len(data.pools) > 1)
            add_sections(POOLED_SECTIONS, pool, label, _describe_pool(data, pool))
    return [section for section in sections if section.items]


def _describe_pool(report: ReportData, pool: Pool) -> str:
    """Return which runs the pooled figures average, and whether the best arm is among them."""
    runs = report.done[report.done["task"] == pool.task]
    pooled = runs[runs["label"].isin(pool.analyses)]
    text = (
        f"From here on, figures average {format_count(len(pooled), 'run')} on {pool.task}: those "
        f"of {format_list(list(pooled['arm'].unique()))}, with a mean gap of "
        f"{pooled['gap'].mean():.3f}."
    )
    if not (best := runs[runs["arm"] == runs["arm"].iloc[0]])["id"].isin(pooled["id"]).any():
        text += (
            f" The scout's pool leaves out {best['arm'].iloc[0]}, which has the lowest KL, and a "
            f"gap of {best['gap'].mean():.3f}."
        )
    if pool.concatenate_tables("leak_by_op").empty:
        text += " No context is confident here, so there is no leak to measure."
    return text
