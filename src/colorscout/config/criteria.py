"""Criteria: inequalities on the columns of `results`, which state a scout's question."""

import math
import operator
import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from colorscout.errors import UserError, format_suggestion

MAX_CRITERIA = 50
OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
SYMBOLS = {"<=": "≤", ">=": "≥"}
PASS_LINE_CRITERION = "eem >= pass_line"  # the color task's default

# The numeric columns of every row of `results`.
TRAINING_COLUMNS = ("round", "seed", "steps", "lines", "seconds", "dollars")
KL_COLUMNS = ("kl", "kl_se")
COLOR_COLUMNS = ("eem", "eem_se", "ceiling", "floor", "gap", "skill", "pass_line")
SEQUENCE_COLUMNS = ("loss", "loss_se", "bayes_loss")
# These take more work, so a row has them only if a criterion names one.
REMOVAL_COLUMNS = ("removal", "spill", "landing")
PROBE_COLUMN = "probe_r2"
CHANGE_COLUMNS = ("eem_change", "gap_change", "kl_change", "loss_change")


class Criterion(NamedTuple):
    column: str
    comparison: str  # a key of `OPERATORS`
    limit: float | str  # a number, or another column

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.column, self.limit) if isinstance(name, str)]

    @property
    def is_upper_limit(self) -> bool:
        return self.comparison.startswith("<")

    def __str__(self) -> str:
        limit = self.limit if isinstance(self.limit, str) else f"{self.limit:,.12g}"
        return f"{self.column} {SYMBOLS.get(self.comparison, self.comparison)} {limit}"


@cache
def parse_criterion(text: str) -> Criterion:
    """Return the criterion in `text`, such as "kl <= 0.05", "0.8 ≤ removal" or "eem > floor"."""
    normalized = text.translate(str.maketrans({"≤": "<=", "≥": ">=", "−": "-"}))
    match = re.fullmatch(r"([^<>=]+)([<>]=?)([^<>=]+)", normalized)
    if match:
        left, comparison, right = _parse_operand(match[1]), match[2], _parse_operand(match[3])
        if isinstance(left, str):
            return Criterion(left, comparison, right)
        if isinstance(right, str):
            return Criterion(right, comparison.translate(str.maketrans("<>", "><")), left)
    raise UserError(
        f"{text!r} should be one column, one of <, <=, > and >=, and a number, as in 'kl <= 0.05'"
    )


def _parse_operand(text: str) -> float | str:
    try:
        number = float(text)
        if math.isfinite(number):
            return number
    except ValueError:
        pass
    prefix, dot, column = text.strip().rpartition(".")
    if re.fullmatch(r"[\d\s.,%+-]*|[+-]?(inf|nan)", text.strip()):
        raise UserError(f"{text.strip()!r} should be a column, or a finite number such as 0.05")
    return prefix + dot + column.lower()


def check_column(name: str, columns: Collection[str]) -> None:
    """Raise unless `name` is one of `columns`, and say which key of `[report]` it needs."""
    if name in columns:
        return
    for names, key in (
        (REMOVAL_COLUMNS, "removal"),
        (CHANGE_COLUMNS, "baseline"),
        ((PROBE_COLUMN,), "probe"),
    ):
        if name in names and not any(other in columns for other in names):
            raise UserError(f"the column {name} needs [report] {key}, on a task that has it")
    raise UserError(f"there is no numeric column {name!r}; {format_suggestion(name, columns)}")
