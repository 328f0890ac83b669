"""Stored JSON documents: their format version, and the error for a corrupt one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from colorscout.errors import UserError
from colorscout.files import to_json, write_bytes

FORMAT = 3
INSPECTION_PREFIXES = ("probe-", "removal-", "attention-", "patching-", "heads-")


class CorruptFileError(UserError):
    """A stored file cannot be read."""


def write_document(path: Path, document: Mapping[str, Any], indent: int | None = 1) -> None:
    """Write `document` to `path` atomically, with the current format version."""
    write_bytes(path, to_json({"format": FORMAT, **document}, indent).encode())


def read_document(path: Path) -> Any:
    """Return the JSON object at `path`. Raise if it is corrupt, or of a later format."""
    return parse_document(path.read_bytes(), path)[1]


def parse_document(text: str | bytes, path: Path) -> tuple[int, Any]:
    """Return the format version and the object in `text`. A missing key counts as corruption."""

    class Stored(dict[str, Any]):
        def __missing__(self, key: str) -> NoReturn:
            raise create_corruption_error(path, f"it has no {key!r}")

    try:
        document = json.loads(text, object_hook=Stored)
        version = int(document.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise create_corruption_error(path, error) from None
    check_format(version, path)
    return version, document


def check_format(version: int, path: Path) -> None:
    """Raise if `version` is later than this release can read."""
    if version > FORMAT:
        raise UserError(
            f"{path} is in format {version}, and this colorscout reads up to {FORMAT}; upgrade it"
        )


def create_corruption_error(path: Path, cause: object) -> CorruptFileError:
    """Return an error that says what to restore or delete, to recover from `cause`."""
    is_derived = path.name.startswith(
        ("analysis-", "replies-", "scores-", "inputs-", *INSPECTION_PREFIXES)
    )
    needs_retraining = path.parent.parent.name == "by-id" and not is_derived
    target = f"the run's whole directory, {path.parent}," if needs_retraining else "it"
    return CorruptFileError(
        f"{path} is damaged ({cause}); restore it, or delete {target} and run again"
    )
