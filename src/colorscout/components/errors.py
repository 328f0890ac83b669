"""Errors in a user's code, reported with its file and line."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from colorscout.components.component import Component
from colorscout.components.paths import PRIVATE_PREFIX, is_library_path
from colorscout.errors import UserError


class ComponentError(UserError):
    """A component ran, but its result or its behavior cannot be used."""

    @classmethod
    def create(cls, component: Component, problem: str) -> ComponentError:
        """Return an error whose message is the component's description, followed by `problem`."""
        return cls(f"{component.describe()} {problem}")

    @classmethod
    def create_for_any(cls, components: Sequence[Component], problem: str) -> ComponentError:
        """Return such an error for a `problem` that any of `components` may have caused."""
        return cls(f"{' or '.join(component.describe() for component in components)} {problem}")


@contextmanager
def wrap_component_errors(*components: Component) -> Iterator[None]:
    """Raise any error as a `ComponentError` that names the innermost line of the user's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        codes = [code for c in components if c.digest and (code := c.get_code())]
        lines = [
            f"{frame.f_code.co_filename}, line {line_number}"
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").startswith(PRIVATE_PREFIX)
            and not is_library_path(frame.f_code.co_filename)
        ]
        if isinstance(error, SyntaxError):
            lines.append(f"{error.filename}, line {error.lineno}")
        if not codes or (isinstance(error, UserError) and not lines):
            raise
        location = lines[-1] if lines else " or ".join(dict.fromkeys(c.location for c in codes))
        error_type = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise ComponentError(f"{location}: {error_type}{error}") from error
