"""The settings of a task other than the color task: a component that is a `SequenceTask`."""

import inspect
import pkgutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError

from colorscout.components.component import BUILT_IN, Component, filter_custom
from colorscout.config.base import format_validation_error
from colorscout.errors import UserError
from colorscout.files import compute_digest
from colorscout.formatting import format_setting

MAX_ANSWER_VALUES = 250_000_000  # contexts × length × vocabulary_size; 2 GB in float64
ASSUMED_LENGTH = 32  # for estimates, since parsing does not run a user's code


@dataclass(frozen=True)
class SequenceTaskSpec:
    component: Component
    # (length, vocabulary_size), if the task is built in.
    shape: tuple[int, int] | None = field(default=None, compare=False)
    group_count: ClassVar[int] = 1
    probe_targets: ClassVar[tuple[str, ...]] = ("belief",)

    @classmethod
    def parse(cls, raw_value: Any, directory: Path | None) -> SequenceTaskSpec:
        """Parse a `task` table. A built-in task is validated, and gets its default options."""
        component = Component.parse(raw_value, "task", directory)
        if component.digest:
            return cls(component)
        task_class = pkgutil.resolve_name(f"colorscout.{BUILT_IN['task'][component.use]}")
        component.check_arguments(task_class)
        try:
            task = task_class(**component.options)
        except ValidationError as error:
            raise UserError(format_validation_error(error, component.use)) from None
        arguments = inspect.signature(task_class).bind(**component.options)
        arguments.apply_defaults()
        component = replace(component, settings=dict(arguments.arguments))
        return cls(component, (task.length, task.vocabulary_size))

    @property
    def components(self) -> list[Component]:
        """The task itself, if it is the user's."""
        return filter_custom([self.component])

    @property
    def estimated_length(self) -> int:
        """Its length if it is built in or has that option, and otherwise a guess."""
        length = self.shape[0] if self.shape else self.component.options.get("length")
        return length if isinstance(length, int) else ASSUMED_LENGTH

    def apply_changes(self, changes: dict[str, Any]) -> SequenceTaskSpec:
        """Return a copy whose options are updated with `changes`."""
        settings = self.component.settings | changes
        return self.parse(replace(self.component, settings=settings), None)

    def check_context_count(self, count: int) -> None:
        """Raise if the answers to `count` contexts would be too large, as far as that is known."""
        check_answer_size(count, *self.shape or (1, 1))

    def get_effective_settings(self) -> str:
        """Return its part of a run's id."""
        return self.component.identity

    def to_data(self) -> dict[str, Any]:
        """Return the form in which a store records it."""
        return self.component.to_data()

    def __str__(self) -> str:
        options = [
            f"{key} = {text if len(text := format_setting(value)) < 40 else compute_digest(value)}"
            for key, value in self.component.options.items()
            if value is not False
        ]
        return self.component.name + (f" ({', '.join(options)})" if options else "")


def check_answer_size(count: int, length: int, vocabulary_size: int) -> None:
    """Raise unless `count` is positive, and the (count, length, vocabulary_size) answers fit."""
    if not 1 <= count * length * vocabulary_size <= MAX_ANSWER_VALUES:
        raise UserError(
            f"contexts × length × vocabulary_size is {count:,} × {length:,} × {vocabulary_size:,}, "
            f"and must be from 1 to {MAX_ANSWER_VALUES:,}; change evaluation.contexts or the count"
        )
