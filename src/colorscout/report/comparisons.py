"""A comparison as tables of text, the same in the terminal and in the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from colorscout.files import compute_digest
from colorscout.formatting import (
    format_count,
    format_interval,
    format_number,
    format_setting,
    format_verdict,
)
from colorscout.report.table import Table
from colorscout.scoring.types import MEASURE_TITLES, Comparison, Difference, list_measures
from colorscout.tasks.color.thresholds import LANGUAGE_SCORES

SIDES = ("first", "second")


def iter_comparison_tables(comparison: Comparison) -> Iterator[Table]:
    """Yield each table that a result of `compare` has the data for."""
    yield _build_means_table(comparison)
    if comparison["by_op"]:
        yield _build_op_table(comparison["by_op"])
    if "movement" in comparison:
        yield _build_movement_table(comparison)
    if "top_answers" in comparison:
        yield _build_top_answer_table(comparison)
    if any(comparison.get("boundary", {}).values()):
        yield _build_overlap_table(comparison)
    if comparison["differences"]:
        yield _build_settings_table(comparison["differences"])


def get_titled_differences(comparison: Any) -> dict[str, Difference]:
    """Return each overall difference, by its title."""
    language = comparison.get("language", {})
    return {MEASURE_TITLES[key]: comparison[key] for key in list_measures(comparison)} | {
        LANGUAGE_SCORES[key][0]: difference for key, difference in language.items()
    }


def _build_means_table(comparison: Comparison) -> Table:
    if comparison["kind"] == "runs":
        clusters = (
            f", in {format_count(comparison['clusters'], 'cluster')} that share query operands"
        )
        clusters = clusters if comparison["by_op"] else ""  # each sequence is its own cluster
        method = (
            "On "
            f"{format_count(comparison['contexts'], 'context')}{clusters}. "
            "The interval is over contexts: it says nothing of seeds."
        )
    else:
        sizes = (format_count(len(seeds), "seed") for seeds in comparison["seeds"].values())
        method = f"Over {' against '.join(sizes)}, {comparison['method']}."
    differences, digits = get_titled_differences(comparison), get_digit_count(comparison)
    warnings = (f"Warning: {text}." for text in comparison["warnings"])
    return Table(
        "means",
        f"First {comparison['first']}, second {comparison['second']}",
        " ".join([method, *_format_notes(comparison), *warnings]),
        [{"measure": title, **difference} for title, difference in differences.items()],
        ["", *SIDES, "difference (95% interval)", "verdict"],
        [
            [
                title,
                *_format_sides(value, digits),
                format_interval(value, digits),
                format_verdict(value),
            ]
            for title, value in differences.items()
        ],
    )


def get_digit_count(scores: Mapping[str, Any]) -> int:
    """Return the decimals to show. A sequence task's KL is often below 0.001."""
    return 5 if "loss" in scores else 4


def _build_op_table(by_op: dict[str, dict[str, Any]]) -> Table:
    measures = "eem", "kl"
    return Table(
        "by-op",
        "By op",
        " ".join(_format_notes(*by_op.values())),
        [{"op": op, "measure": m, **group[m]} for op, group in by_op.items() for m in measures],
        ["", "difference in EEM", "difference in KL"],
        [[op, *(format_interval(group[m]) for m in measures)] for op, group in by_op.items()],
    )


def _build_movement_table(comparison: Any) -> Table:
    records = [
        {"measure": measure, **counts, "net": comparison[measure]["difference"]}
        for measure, counts in comparison["movement"].items()
    ]
    return Table(
        "movement",
        "What the mean hides",
        "A win is a context where the second does better.",
        records,
        ["", "wins", "ties", "losses", "mean absolute movement", "net"],
        [
            [
                MEASURE_TITLES[record["measure"]],
                *(f"{record[key]:,}" for key in ("wins", "ties", "losses")),
                *(
                    format_number(record[key], digits=get_digit_count(comparison))
                    for key in ("mean_absolute", "net")
                ),
            ]
            for record in records
        ],
    )


def _build_top_answer_table(comparison: Comparison) -> Table:
    top = comparison["top_answers"]
    titles = {"right": "is a right one", "repeats": "merely repeats a color"}
    test_cells = [
        [
            titles[key],
            *(f"{test[side]:,}" for side in SIDES),
            "{only_first:,}, {only_second:,}".format(**test),
            f"{test['nominal_p']:.2g}" if test["nominal_p"] else "below 1e-300",
        ]
        for key, test in comparison["mcnemar"].items()
    ]
    return Table(
        "top-answers",
        "Top answers",
        f"The top answer changed in {top['changed']:,} of "
        f"{format_count(comparison['contexts'], 'context')}. A margin is between the top two "
        "logits. The exact McNemar tests are nominal: they ignore clusters, and how many tests "
        "were made.",
        [
            {"measure": key, **values}
            for key, values in (comparison["mcnemar"] | top).items()
            if key != "changed"
        ],
        ["", *SIDES, "only first, only second", "nominal p"],
        [
            *test_cells,
            ["distinct colors", *_format_sides(top["distinct"], 0), "", ""],
            ["entropy (nats)", *_format_sides(top["entropy"]), "", ""],
            ["median margin where changed", *_format_sides(top["margin_where_changed"]), "", ""],
            ["median margin elsewhere", *_format_sides(top["margin_elsewhere"]), "", ""],
        ],
    )


def _build_overlap_table(comparison: Comparison) -> Table:
    overlaps = {side: overlap for side, overlap in comparison["boundary"].items() if overlap}
    counts = (
        f"{overlap['contexts_in_corpus']:,} for the {side}" for side, overlap in overlaps.items()
    )
    records = [
        {"side": side, "queries": kind, **overlap[kind]}
        for side, overlap in overlaps.items()
        for kind in ("seen", "unseen")
    ]
    return Table(
        "boundary",
        "The data boundary",
        "A query is seen if its (op, a, b) occurs in the training corpus. Whole contexts found "
        f"there: {', '.join(counts)}.",
        records,
        ["", "queries", "contexts", "EEM", "KL"],
        [
            [
                row["side"],
                row["queries"],
                f"{row['contexts']:,}",
                *(format_number(row[m]) for m in ("eem", "kl")),
            ]
            for row in records
        ],
    )


def _build_settings_table(differences: dict[str, dict[str, Any]]) -> Table:
    records, cells = [], []
    for key, difference in differences.items():
        values = difference.get("names") or [difference[side] for side in SIDES]
        if values[0] == values[1]:  # two dopesheets with one name
            values = [f"{values[0]} ({compute_digest(difference[side])[:6]})" for side in SIDES]
        texts = [
            {"false": "off", "true": "on"}.get(text, text) for text in map(format_setting, values)
        ]
        cells.append([key, *texts])
        numbers = {
            side: difference[side] for side in SIDES if isinstance(difference[side], int | float)
        }
        records.append({"setting": key} | dict(zip(SIDES, texts, strict=True)) | numbers)
    return Table("settings", "Settings that differ", "", records, ["", *SIDES], cells)


def _format_sides(values: Mapping[str, Any], digits: int = 3) -> list[str]:
    return [format_number(values[side], digits=digits) for side in SIDES]


def _format_notes(*groups: Mapping[str, Any]) -> list[str]:
    notes = (group[measure]["note"] for group in groups for measure in list_measures(group))
    return [f"Note: {note}." for note in dict.fromkeys(notes) if note]
