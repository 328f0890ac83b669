"""Formatting numbers and settings, identically for the terminal and the report."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any


def format_number(value: float | None, error: float | None = None, digits: int = 3) -> str:
    """Return `value` with `digits` decimals, ± `error` if given; a dash for None or NaN."""
    if value is None or math.isnan(value):
        return "–"
    spread = "" if error is None or math.isnan(error) else f" ± {error:.{digits}f}"
    return f"{value:z.{digits}f}{spread}"


def format_distinct_pair(value: float, threshold: float) -> tuple[str, str]:
    """Return both numbers with four decimals, or with enough to tell them apart."""
    digits = next((n for n in range(4, 9) if f"{value:.{n}f}" != f"{threshold:.{n}f}"), 4)
    return f"{value:.{digits}f}", f"{threshold:.{digits}f}"


def format_interval(estimate: Mapping[str, Any], digits: int = 4) -> str:
    """Return an estimate's `difference`, with its interval if it has one."""
    if math.isnan(estimate["difference"]):
        return "–"
    difference, low, high = (
        f"{estimate[key]:+z.{digits}f}" for key in ("difference", "low", "high")
    )
    return difference if math.isnan(estimate["low"]) else f"{difference} ({low} to {high})"


def format_verdict(difference: Mapping[str, Any]) -> str:
    """Return a difference's verdict, and the seeds needed if it is inconclusive."""
    if difference["verdict"] != "not distinguishable" or "seeds_needed" not in difference:
        return difference["verdict"]
    seeds = difference["seeds_needed"]
    return "not distinguishable; " + (
        f"needs about {seeds} seeds" if seeds else "too small to settle"
    )


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours."""
    if math.isnan(seconds):
        return "–"
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_cost(amount: float) -> str:
    """Return `amount` in dollars."""
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.2f}"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralised if needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_seed_count(arm_row: Mapping[str, Any]) -> str:
    """Return an arm's number of scored seeds, and that of its failed ones if it has any."""
    return f"{arm_row['seeds']}" + (
        f" ({arm_row['failed']} more failed)" if arm_row["failed"] else ""
    )


def format_lr_result(result: Mapping[str, Any]) -> str:
    """Return the LR finder's suggestion, or the reason for none, as a sentence."""
    if result["problem"]:
        return f"The curve supports no suggestion: {result['problem']}."
    text = "The run's suggested rate is {suggestion:g}, and {low:g} to {high:g} is usable."
    return text.format(**result)


def format_curve_point(point: Mapping[str, float]) -> str:
    """Return the training loss and the scores of one evaluation step."""
    scores = "EEM {eem:.3f}  KL {kl:.3f}" if "eem" in point else "KL {kl:.5f}"
    return ("loss {train_loss:.3f}  " + scores).format(**point)


def format_setting(value: Any) -> str:
    """Return a setting's value as it is typed after `--set`."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_setting, value))
    return str(bool(value)).lower() if value is None or isinstance(value, bool) else str(value)


def format_measure(value: float | None, limit: float | None = None) -> str:
    """Return `value` with three significant digits, or with enough to tell it from `limit`."""
    if value is None or math.isnan(value):
        return "–"
    if abs(value) >= 1000 or isinstance(value, int):
        return f"{value:,.0f}"
    digits = (n for n in range(3, 10) if limit is None or f"{value:.{n}g}" != f"{limit:.{n}g}")
    return f"{Decimal(f'{value:z#.{next(digits, 3)}g}'):f}"


def format_criteria_met(row: Mapping[str, Any]) -> str:
    """Return a run's verdict; or for an arm's row, how many of its seeds meet the criteria."""
    if "seeds" in row and row["seeds_met"] is not None:
        return f"{row['seeds_met']:.0f} of {row['seeds'] + row['failed']}"
    return {True: "yes", False: "no"}.get(row["criteria_met"], "–")


def format_list(items: Sequence[str], max_count: int = 6) -> str:
    """Return "a, b and c". Items past `max_count` are only counted."""
    if len(items) > max_count:
        items = [*items[: max_count - 1], f"{len(items) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
