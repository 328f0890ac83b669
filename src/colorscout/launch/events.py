"""The events of a run, for progress displays. They are plain data, so they can cross processes."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Event(NamedTuple):
    """The argument of the `report` callback of `run`."""

    id: str
    # "error": the run stopped short of a result, and can be tried again.
    kind: Literal["waiting", "started", "progress", "notice", "error", "ended"]
    step: int = 0
    row: dict[str, float] | None = None  # the curve's new row, at an evaluation step
    message: str = ""
    label: str = ""  # of the run in its scout


type EventCallback = Callable[[Event], None]
