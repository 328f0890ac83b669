"""The error that a user can fix, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """An error in a user's input. The command line prints the message and exits with 2."""


def describe_expected_error(error: Exception) -> str | None:
    """Return the message for an error that a user can fix, or None if it needs a traceback."""
    message = str(error) if isinstance(error, UserError | OSError) else None
    return _describe_memory_error(error) or message


def _describe_memory_error(error: BaseException | None) -> str | None:
    """Return a message if `error` or its cause is an allocation failure, or else None."""
    if error is None:
        return None
    patterns = ("can't allocate memory", "out of memory", "bad_alloc", "failed to map segment")
    if isinstance(error, MemoryError) or any(pattern in str(error) for pattern in patterns):
        return "there is not enough memory; lower batch, --jobs or the model's size"
    return _describe_memory_error(error.__cause__)


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the choice nearest to `word`, or else the choices."""
    choices = list(choices)
    lowered = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f"did you mean {lowered[nearest[0]]!r}?"
    ellipsis = ", …" if len(choices) > 30 else ""
    return f"choose from {', '.join(choices[:30])}{ellipsis}" if choices else "there are none yet"
