"""Reading a dopesheet from CSV, as people and spreadsheets write it."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from fractions import Fraction
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path

from colorscout.config.color_task import OPS
from colorscout.config.dopesheet import TIMINGS, Column, Dopesheet
from colorscout.errors import UserError, format_suggestion
from colorscout.files import locate_file, read_text

LABEL_COLUMNS = ("step", "phase", "action")
RATE_COLUMNS = ("lr", "replacement", "proctor")  # the columns that any run's schedule may have
ABSOLUTE_STEP = re.compile(r"(\d{1,15})(?:[.,]00?)?")  # not 10.000, which may be ten thousand
NUMBER_LIKE = re.compile(r"\W*\d[\W\de]*|nan|inf", re.IGNORECASE)
MAX_ROWS, MAX_COLUMNS = 100_000, 100

Rows = dict[int, list[str]]  # cells, by line number


def load_dopesheet(name: str | Path, relative_to: Path = Path()) -> Dopesheet:
    """Return the bundled dopesheet called `name`, or the CSV file at that path."""
    path = locate_file(name, "dopesheets", relative_to)
    text = read_text(path)
    try:
        return parse_dopesheet(text)
    except (UserError, csv.Error) as error:
        raise UserError(f"{path}: {error}") from None


@lru_cache(maxsize=32)  # the runs of a scout share a few sheets
def parse_dopesheet(text: str) -> Dopesheet:
    """Return the dopesheet in the CSV `text`."""
    header_line, header, rows = _find_table(text)
    names = {heading: heading.split(":")[0].strip() for heading in header if heading}
    if len(rows) > MAX_ROWS or len(names) > MAX_COLUMNS:
        raise UserError(f"a sheet holds at most {MAX_ROWS:,} rows and {MAX_COLUMNS} columns")
    for name, count in Counter(names[heading] for heading in header if heading).items():
        if count > 1:
            raise UserError(f"line {header_line}: there are two {name!r} columns; keep one")
    cells = {heading: dict[int, str]() for heading in names}
    for line, row in rows.items():
        for heading, cell in zip(chain(header, repeat("")), row, strict=False):
            if cell and not heading:
                raise UserError(
                    f"line {line}: {cell!r} is under no heading; is there an extra comma?"
                )
            if cell:
                cells[heading][line] = cell
    steps = _resolve_steps({line: cells["step"].get(line, "") for line in rows})

    columns = {}
    for heading, name in names.items():
        if (
            name not in LABEL_COLUMNS
            and cells[heading]
            and not _is_comment_column(heading, cells[heading])
        ):
            with _prefix_line_number(header_line):
                style = _parse_style(heading)
            keys = _parse_keys(name, style["space"], cells[heading], steps)
            columns[name] = Column.parse({"keys": keys, **style}, name)
    if not columns:
        raise UserError("the sheet has no values; add a column such as lr, with at least one key")
    return Dopesheet(length=max(steps.values()), columns=columns)


@contextmanager
def _prefix_line_number(line: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"line {line}: {error}") from None


def _find_table(text: str) -> tuple[int, list[str], Rows]:
    """Return the header's line number, the header, and the non-empty rows below it."""
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = Rows()
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[reader.line_num] = cells
            if len(rows) > 2 * MAX_ROWS:
                break
        for line, row in rows.items():
            header = [cell.lower() for cell in row]
            if "step" in header and sum(map(bool, header)) > 1:
                return line, header, {n: row for n, row in rows.items() if n > line}
    raise UserError("found no header; it needs STEP and a value column, such as STEP,lr")


def _is_comment_column(heading: str, cells: dict[int, str]) -> bool:
    """Return whether a column holds only words, under a heading unlike any known one."""
    is_known = ":" in heading or get_close_matches(heading, (*RATE_COLUMNS, *OPS), cutoff=0.8)
    return not is_known and not any(NUMBER_LIKE.fullmatch(cell) for cell in cells.values())


def _parse_style(heading: str) -> dict[str, str]:
    name, space, timing, *extra = [part.strip() for part in f"{heading}::".split(":")]
    if not name or any(extra):
        raise UserError(f"the heading {heading!r} should read name[:space[:timing]]")
    space, timing = space or "linear", {"": "minjerk", "step-end": "step"}.get(timing, timing)
    if space in TIMINGS and space != "linear":
        raise UserError(f"{space!r} is a timing, not a space; write {name}::{space}")
    for kind, word, choices in ("space", space, ["linear", "log"]), ("timing", timing, [*TIMINGS]):
        if word not in choices:
            raise UserError(
                f"unknown {kind} {word!r} in {heading!r}; {format_suggestion(word, choices)}"
            )
    return {"space": space, "timing": timing}


def _resolve_steps(cells: dict[int, str]) -> dict[int, int]:
    """Return each line's step. A relative step counts from the absolute rows around it."""

    def fill_forward(steps: list[int | None]) -> list[int | None]:
        last = None
        return [last := (last if step is None else step) for step in steps]

    absolute = [int(m[1]) if (m := ABSOLUTE_STEP.fullmatch(c)) else None for c in cells.values()]
    neighbors = zip(
        absolute, fill_forward(absolute), fill_forward(absolute[::-1])[::-1], strict=True
    )
    steps, latest = {}, 0
    for (line, cell), (step, previous, following) in zip(cells.items(), neighbors, strict=True):
        with _prefix_line_number(line):
            if step is not None and step < latest:
                raise UserError(
                    f"STEP goes back from {latest} to {step}. If you meant +{step}, a spreadsheet "
                    "has dropped the +, so format the column as text; if not, put the rows in order"
                )
            steps[line] = (
                _resolve_relative_step(cell, previous, following) if step is None else step
            )
            latest = latest if step is None else step
    return steps


def _resolve_relative_step(cell: str, previous: int | None, following: int | None) -> int:
    if not cell:
        raise UserError("STEP is blank; give the row a step, or delete it")
    if not (match := re.fullmatch(r"([+-])(?:(\d{1,15})|0?[.,](\d{1,20}))", cell)):
        raise UserError(
            f"STEP {cell!r} should be a plain whole number, +N, -N, +0.F or -0.F "
            "(a spreadsheet drops the + unless the cell is formatted as text)"
        )
    sign, whole, digits = match.groups()
    anchor, direction, side = (previous, 1, "above") if sign == "+" else (following, -1, "below")
    if anchor is None:
        raise UserError(f"STEP {cell} needs an absolute row {side} it")
    if whole:
        offset = Fraction(whole)
    elif previous is None or following is None:
        raise UserError(f"STEP {cell} needs absolute rows both above and below it")
    else:
        offset = Fraction(f"0.{digits}") * (following - previous)
    if (step := round(anchor + direction * offset)) < 0:
        raise UserError(f"STEP {cell} falls before step 0")
    return step


def _parse_keys(
    name: str, space: str, cells: dict[int, str], steps: dict[int, int]
) -> list[tuple[int, float]]:
    keys: dict[int, float] = {}
    for line, cell in cells.items():
        with _prefix_line_number(line):
            try:
                value = float(cell.replace(",", "."))
            except ValueError:
                value = math.nan
            if not math.isfinite(value):
                raise UserError(f"{name} is {cell!r}, which is not a finite number, as 0.5 is")
            if name in (*RATE_COLUMNS, *OPS) and value < 0:
                raise UserError(f"{name} is {cell}, and it cannot be negative")
            if space == "log" and value <= 0:
                raise UserError(f"{name} is {cell}, and a log column needs values above 0")
            if keys.setdefault(steps[line], value) != value:
                raise UserError(f"{name} has two different keys at step {steps[line]}; keep one")
    return sorted(keys.items())
