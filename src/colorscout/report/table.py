"""A table of the report or of the terminal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from colorscout.evaluation.tables import Row
from colorscout.formatting import format_number


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    records: list[dict[Any, Any]]  # the numbers, for the CSV file
    headings: list[str]
    cells: list[list[str]]  # the text that is shown
    has_text_column: bool = False  # the last column is prose, which wraps

    @classmethod
    def from_frame(
        cls,
        name: str,
        title: str,
        caption: str,
        data: Any,
        columns: Mapping[str, Callable[[Row], str]],
    ) -> Table:
        """Return a table of the DataFrame `data`. `columns` formats a row for each heading."""
        records = data.to_dict("records")
        cells = [[format_cell(record) for format_cell in columns.values()] for record in records]
        return cls(name, title, caption, records, list(columns), cells)


def create_number_formatter(key: str, digits: int = 3) -> Callable[[Row], str]:
    """Return a function that formats a row's `key`, ± its `key_sd` if the row has one."""
    return lambda row: format_number(row[key], row.get(f"{key}_sd"), digits)
