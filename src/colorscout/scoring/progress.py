"""The progress bar of a long measurement."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import track


def track_progress[T](items: Sequence[T], description: str) -> Iterable[T]:
    """Iterate over `items`, with a bar in a terminal or a notebook."""
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    return track(items, description, console=console, transient=True, disable=not is_shown)
