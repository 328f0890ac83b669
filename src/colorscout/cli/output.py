"""Printing: results go to stdout, and everything else to stderr."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from colorscout.files import to_json
from colorscout.tasks.color.colors import COLOR_NAMES

# With markup and emoji off, a user's text is shown as typed.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def print_json(document: Any) -> None:
    """Print `document` as strict JSON."""
    click.echo(to_json(document))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], console: Console = out
) -> None:
    """Print a table with every column but the first aligned right. No cell is cut or wrapped."""
    # Laid out here, as rich's own table takes over a millisecond a row.
    table = [[c if isinstance(c, Text) else Text(c) for c in row] for row in (headings, *rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]

    def render_line(name: Text, *cells: Text) -> Text:
        text = Text.assemble(name, " " * (widths[0] - name.cell_len))
        for cell, width in zip(cells, widths[1:], strict=True):
            text.append(" " * (2 + width - cell.cell_len)).append_text(cell)
        return text

    head, *body = (render_line(*row) for row in table)
    head.stylize("bold")
    console.print(Text("\n").join([head, Text("─" * head.cell_len), *body]), soft_wrap=True)


def print_pass_line(pass_line: float) -> None:
    """Print the footnote of a table of scores."""
    click.echo(f"\nThe pass line is EEM {pass_line:.3f}; ± is one standard error.")


def colorize_token(token: str) -> Text:
    """Return a color's name on a background of that color, and any other token unstyled."""
    if token not in COLOR_NAMES:
        return Text(token)
    red, green, blue = (17 * int(digit, 16) for digit in token[1:])
    foreground = "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 128 else "bright_white"
    return Text.assemble((token, f"{foreground} on rgb({red},{green},{blue})"))
